// Package config holds sandboxd's settings and reads them from flags, variables and a YAML file.
//
// It checks each value's form and range. What a value refers to (a language, an image, an egress rule)
// is checked by the package that uses it.
package config

import (
	"slices"
	"time"

	"github.com/sandboxd/sandboxd/internal/language"
)

// Config is every setting. The table in settings.go gives each one's names, default and meaning.
type Config struct {
	DataDir   string
	LogFormat string
	Insecure  []string

	// One job.
	DefaultLanguage  string
	Memory           int64
	CPUs             float64
	PidsLimit        int
	DiskLimit        int64
	User             string
	Network          string
	DefaultTimeout   time.Duration
	CompileTimeout   time.Duration
	MaxStdoutBytes   int64
	MaxArtifactBytes int64

	// Images and languages.
	Images      map[string]string
	Languages   map[string]language.Definition
	PullPolicy  string
	PullTimeout time.Duration
	// RegistryMirrors lists, for a registry's host, the mirrors to try before it.
	RegistryMirrors map[string][]string
	MaxImageBytes   int64
	DockerHost      string

	// Installs and egress.
	InstallNetwork   string
	InstallTimeout   time.Duration
	InstallDiskLimit int64
	// Packages holds, for a language or "exec", lists of packages that are each written as CODE_DEPS is.
	Packages map[string][]string
	// Mirrors includes pip_index and npm_registry.
	Mirrors         map[string]string
	EgressAllow     []string
	EgressOnly      []string
	MaxConnections  int
	LayerCacheBytes int64
	UnpinnedTTL     time.Duration

	// All sandboxes together.
	MaxConcurrency int
	TotalMemory    int64
	TotalPids      int
	DiskReserve    int64
	StartAhead     int

	// Requests and tasks.
	ShutdownTimeout      time.Duration
	AllowedImages        []string
	AllowNetworkOverride bool

	// Workspaces.
	// ExecImage is empty when it is to be Python's image.
	ExecImage      string
	MaxTimeout     time.Duration
	QuotaBytes     int64
	Retention      time.Duration
	SweepInterval  time.Duration
	UIDMin, UIDMax int
	MaxResident    int
	ResidentIdle   time.Duration
	MaxREPLs       int
	REPLIdle       time.Duration

	MaxCommandBytes int64
	MaxUploadBytes  int64
	MaxOutputFiles  int
	MaxOutputBytes  int64

	// The HTTP API.
	Addr            string
	APIKey          string
	AllowAnonymous  bool
	TLSCert, TLSKey string
	ClientTimeout   time.Duration
	MergeStderr     string
	MaxRequestBytes int64
	MaxAttachments  int
	MaxBatchFiles   int
	MaxBatchBytes   int64
	MaxCases        int

	// The poller.
	URL             string
	Token           string
	Concurrency     int
	Tags            []string
	Description     string
	TaskTimeout     time.Duration
	UploadArtifacts bool
}

// The protections that Insecure can name.
const (
	NoCgroups = "no-cgroups"
	SingleUID = "single-uid"
)

// LostWithout says what going without a protection means.
func LostWithout(protection string) string {
	if protection == NoCgroups {
		return "sandboxes have no memory, CPU or process limits"
	}
	return "sandboxes run as this user's own uid, with only the namespaces between them and its files"
}

// Allows reports whether the operator chose to go without a protection.
func (c *Config) Allows(protection string) bool {
	return slices.Contains(c.Insecure, protection)
}

// Default returns the settings of a sandboxd that was given none.
func Default() *Config {
	c := fixedDefaults()
	c.fitToHost()
	return c
}

func fixedDefaults() *Config {
	c := new(Config)
	for _, s := range c.settings() {
		if s.Default == "" {
			continue
		}
		if err := s.value.text(s.Default); err != nil {
			panic("default of " + s.Key + ": " + err.Error())
		}
	}
	return c
}
