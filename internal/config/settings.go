package config

import "strings"

// Group is a set of settings that the same commands use.
type Group string

// The groups.
const (
	General    Group = "General"
	Jobs       Group = "Jobs"
	ImageCache Group = "Images and languages"
	Installs   Group = "Installs and egress"
	Capacity   Group = "Capacity"
	Callers    Group = "Requests and tasks"
	Workspaces Group = "Workspaces"
	Server     Group = "HTTP API"
	Poller     Group = "Poller"
)

// A prefix and the key in capitals make a setting's variable.
const (
	ours   = "SANDBOXD_"
	code   = "CODE_"   // the Docker-based runner's
	runbox = "RUNBOX_" // Runbox's
)

// Setting describes one setting.
type Setting struct {
	Group Group
	// Key is its name in the file.
	Key string
	// Variable is its name in the environment.
	Variable string
	// Default is written as a user would write it. Where it is empty, Help says what applies.
	Default string
	Help    string

	value value
	// secret says that a value may hold a credential, so that no message repeats it.
	secret bool
}

// Flag is the setting's name on the command line.
func (s Setting) Flag() string { return strings.ReplaceAll(s.Key, "_", "-") }

// Form is a short stand-in for the value, such as SIZE.
func (s Setting) Form() string { return s.value.form }

// IsSwitch reports whether the flag alone means true.
func (s Setting) IsSwitch() bool { return s.value.form == switchForm }

// Settings describes every setting, group by group.
func Settings() []Setting { return new(Config).settings() }

// settings binds the settings to c. Where two write one field, the later wins within a source.
func (c *Config) settings() []Setting {
	all := make([]Setting, 0, 80)
	for _, group := range []struct {
		name     Group
		settings []Setting
	}{
		{General, c.general()}, {Jobs, c.jobs()}, {ImageCache, c.imageCache()}, {Installs, c.installs()},
		{Capacity, c.capacity()}, {Callers, c.callers()}, {Workspaces, c.workspaces()},
		{Server, c.server()}, {Poller, c.poller()},
	} {
		for _, s := range group.settings {
			s.Group = group.name
			all = append(all, s)
		}
	}
	return all
}

func define(prefix, key, defaultText string, v value, help string) Setting {
	return Setting{Key: key, Variable: prefix + strings.ToUpper(key), Default: defaultText, Help: help, value: v}
}

func (s Setting) hidden() Setting {
	s.secret = true
	return s
}

func (s Setting) from(variable string) Setting {
	s.Variable = variable
	return s
}

func (c *Config) general() []Setting {
	return []Setting{
		define(runbox, "root", "", path("DIR", &c.DataDir), "Runbox's name for data_dir"),
		define(ours, "data_dir", "", path("DIR", &c.DataDir), "where images and workspaces are kept; by default sandboxd under $XDG_DATA_HOME or ~/.local/share"),
		define(runbox, "log_format", "text", choice(&c.LogFormat, "text", "json"), "the form of the log on stderr"),
		define(ours, "insecure", "", list(&c.Insecure, oneOf(NoCgroups, SingleUID)), "protections to go without: no-cgroups, single-uid"),
	}
}

func (c *Config) jobs() []Setting {
	return []Setting{
		define(code, "default_language", "", single("NAME", &c.DefaultLanguage, anyText), "the language of a job that names none"),
		define(code, "memory", "512m", memory(&c.Memory), "a sandbox's memory, with no swap"),
		define(code, "cpus", "1.0", cores(&c.CPUs), "a sandbox's share of CPU time, in cores"),
		define(code, "pids_limit", "256", between(&c.PidsLimit, 1, maxPids), "a sandbox's processes and threads"),
		define(ours, "disk_limit", "1GiB", size(&c.DiskLimit, 1), "what a one-off sandbox may write"),
		define(code, "user", "", single("USER[:GROUP]", &c.User, user), "who runs a one-off's code; by default the image's user"),
		define(code, "network", "none", choice(&c.Network, "none", "bridge"), "the network of the run stage"),
		define(runbox, "default_timeout", "60s", duration(&c.DefaultTimeout), "the time limit of a request, or a run, that names none"),
		define(ours, "compile_timeout", "60s", duration(&c.CompileTimeout), "the time limit of a compiler"),
		define(runbox, "max_stdout_bytes", "204800", size(&c.MaxStdoutBytes, 1), "how much of each output stream a reply holds"),
		define(ours, "max_artifact_bytes", "1GiB", size(&c.MaxArtifactBytes, 1), "the artifacts of a task or a run, together"),
	}
}

// maxPids is the kernel's PID_MAX_LIMIT, less room for a sandbox's own pid 1.
const maxPids = 4_000_000

func (c *Config) imageCache() []Setting {
	return []Setting{
		define(ours, "images", "", images(&c.Images), "a language's image, in place of the built-in one"),
		define(ours, "languages", "", languages(&c.Languages), "languages to add or change, as docs/languages.md describes"),
		define(code, "pull_policy", "if-not-present", choice(&c.PullPolicy, "if-not-present", "always", "never"), "when to ask the registry"),
		define(ours, "pull_timeout", "15m", duration(&c.PullTimeout), "the time limit of a pull"),
		define(ours, "registry_mirrors", "", registryMirrors(&c.RegistryMirrors), "mirrors to try first: a list for Docker Hub, or a mapping from registries to lists").hidden(),
		define(ours, "max_image_bytes", "10GiB", size(&c.MaxImageBytes, 1), "the largest image, unpacked"),
		define("", "docker_host", "", single("ADDRESS", &c.DockerHost, anyText), "accepted and unused").hidden(),
	}
}

func (c *Config) installs() []Setting {
	return []Setting{
		define(code, "install_network", "bridge", choice(&c.InstallNetwork, "bridge", "none"), "the network of an install"),
		define(ours, "install_timeout", "10m", duration(&c.InstallTimeout), "the time limit of an install"),
		define(ours, "install_disk_limit", "4GiB", size(&c.InstallDiskLimit, 1), "what an install may write"),
		define(ours, "packages", "", packages(&c.Packages), "the packages that a language, or exec, always has"),
		define(ours, "mirrors", "", mirrors(&c.Mirrors), "a package index for each of pip, npm, go, gem, apk and apt").hidden(),
		define(runbox, "pip_index", "", mirror(&c.Mirrors, "pip"), "Runbox's name for the pip mirror").hidden(),
		define(runbox, "npm_registry", "", mirror(&c.Mirrors, "npm"), "Runbox's name for the npm mirror").hidden(),
		define(ours, "egress_allow", "", list(&c.EgressAllow, anyText), "names, wildcards and CIDRs that are reachable although private"),
		define(ours, "egress_only", "", allowList(&c.EgressOnly), "if set, all that is reachable besides the mirrors"),
		define(ours, "max_connections", "256", count(&c.MaxConnections, 1), "a sandbox's open connections"),
		define(ours, "layer_cache_bytes", "10GiB", size(&c.LayerCacheBytes, 1), "the disk that installed dependencies may take before the least used go"),
		define(ours, "unpinned_ttl", "24h", duration(&c.UnpinnedTTL), "how long an install without exact versions is reused"),
	}
}

func (c *Config) capacity() []Setting {
	return []Setting{
		define(runbox, "max_concurrency", "", count(&c.MaxConcurrency, 1), "jobs at once; by default four for each core, as far as total_memory goes, and at least 4 or concurrency"),
		define(ours, "total_memory", "", memory(&c.TotalMemory), "the memory of all sandboxes together; by default 80% of the host's"),
		define(ours, "total_pids", "", between(&c.TotalPids, 1, maxPids), "the processes of all sandboxes together; by default half of the host's limit"),
		define(ours, "disk_reserve", "1GiB", size(&c.DiskReserve, 0), "free space that no job, upload or pull may take"),
		define(ours, "start_ahead", "4", count(&c.StartAhead, 0), "the most one-off sandboxes of one kind that wait for a job; 0 starts no sandbox or interpreter ahead"),
	}
}

func (c *Config) callers() []Setting {
	return []Setting{
		define(ours, "allowed_images", "", allowList(&c.AllowedImages), "patterns for the images that a request or task may name; by default any"),
		define(ours, "allow_network_override", "true", boolean(&c.AllowNetworkOverride), "let a request or task ask for a network"),
		define(runbox, "shutdown_timeout", "30s", duration(&c.ShutdownTimeout), "how long those that are running get after SIGTERM"),
	}
}

func (c *Config) workspaces() []Setting {
	return []Setting{
		define(runbox, "exec_image", "", single("IMAGE", &c.ExecImage, anyText), "the image that shell commands run in; by default Python's").from("RUNBOX_IMAGE"),
		define(runbox, "max_timeout", "300s", duration(&c.MaxTimeout), "the longest time limit that a request may ask for"),
		define(runbox, "quota_bytes", "1GiB", size(&c.QuotaBytes, 0), "a workspace's disk, its /tmp included; 0 is no quota"),
		define(runbox, "retention", "7d", duration(&c.Retention), "how long an unused workspace is kept"),
		define(runbox, "sweep_interval", "1h", duration(&c.SweepInterval), "how often expired workspaces are looked for"),
		define(runbox, "uid_min", "20000", between(&c.UIDMin, 1, maxUID), "the first uid that identities get"),
		define(runbox, "uid_max", "62000", between(&c.UIDMax, 1, maxUID), "the last uid that identities get"),
		define(ours, "max_resident", "1000", count(&c.MaxResident, 1), "identities' sandboxes that stay started; one identity can have several"),
		define(ours, "resident_idle", "15m", duration(&c.ResidentIdle), "how long such a sandbox waits for the next command"),
		define(ours, "max_repls", "32", count(&c.MaxREPLs, 1), "live REPLs; past it the longest idle one ends"),
		define(ours, "repl_idle", "30m", duration(&c.REPLIdle), "how long an unused REPL lives"),
		define(runbox, "max_command_bytes", "64KiB", size(&c.MaxCommandBytes, 1), "the longest shell command"),
		define(runbox, "max_upload_bytes", "20MiB", size(&c.MaxUploadBytes, 1), "the largest uploaded file"),
		define(runbox, "max_output_files", "20", count(&c.MaxOutputFiles, 1), "the most files that a reply lists"),
		define(runbox, "max_output_bytes", "200MiB", size(&c.MaxOutputBytes, 1), "their size together"),
	}
}

// maxUID is the last id below nobody's.
const maxUID = 65533

func (c *Config) server() []Setting {
	return []Setting{
		define(runbox, "addr", ":8099", single("ADDRESS", &c.Addr, anyText), "where to listen: HOST:PORT, or unix:PATH"),
		define(runbox, "api_key", "", single("KEY", &c.APIKey, credential), "the bearer key; with none, one is made and only loopback is served").hidden(),
		define(runbox, "allow_anonymous", "false", boolean(&c.AllowAnonymous), "serve without a key"),
		define(runbox, "tls_cert", "", path("FILE", &c.TLSCert), "a PEM certificate chain, to serve HTTPS").hidden(),
		define(runbox, "tls_key", "", path("FILE", &c.TLSKey), "its private key").hidden(),
		define(ours, "client_timeout", "30s", duration(&c.ClientTimeout), "how long a client may stall while it sends a request or reads a reply"),
		define(runbox, "merge_stderr", "auto", choice(&c.MergeStderr, "auto", "always", "never"), "append stderr to stdout in replies; auto does it for Runbox's SDKs"),
		define(runbox, "max_request_bytes", "200MiB", size(&c.MaxRequestBytes, 1), "the largest request"),
		define(runbox, "max_attachments", "64", count(&c.MaxAttachments, 1), "the most files sent with one command"),
		define(runbox, "max_batch_files", "1000", count(&c.MaxBatchFiles, 1), "the most files in a batch upload or an archive"),
		define(runbox, "max_batch_bytes", "1GiB", size(&c.MaxBatchBytes, 1), "their size together"),
		define(ours, "max_cases", "1000", count(&c.MaxCases, 1), "the most cases in one request"),
	}
}

func (c *Config) poller() []Setting {
	return []Setting{
		define(ours, "url", "", single("URL", &c.URL, httpURLs), "the platform or hub to take tasks from; several hubs of one cluster are parted by commas").hidden(),
		define(ours, "token", "", single("TOKEN", &c.Token, credential), "the poller's token there").hidden(),
		define(ours, "concurrency", "", count(&c.Concurrency, 1), "tasks at once; by default one for each core"),
		define(ours, "tags", "", list(&c.Tags, anyText), "what this poller offers; it gets a task only if it has all the task's tags"),
		define(ours, "description", "", single("TEXT", &c.Description, anyText), "how the platform lists this poller"),
		define(ours, "task_timeout", "1h", duration(&c.TaskTimeout), "the time limit of a task"),
		define(code, "upload_artifacts", "true", boolean(&c.UploadArtifacts), "upload what a task that succeeds leaves in ARTIFACT_DIR"),
	}
}
