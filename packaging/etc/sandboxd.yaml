# Settings of sandboxd.service and sandboxd-poll.service; `sandboxd serve --help` lists the rest.
# Everyone can read this file. Keys and tokens belong in sandboxd.env.
data_dir: /var/lib/sandboxd/data
