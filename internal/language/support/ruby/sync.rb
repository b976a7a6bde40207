# Output must arrive as it is written, and survive a kill.
$stdout.sync = true
