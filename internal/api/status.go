package api

import (
	"context"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/version"
)

// execImage is how far the preparation of the exec image has got.
type execImage struct {
	// tried is closed when the first attempt has ended.
	tried chan struct{}
	last  atomic.Pointer[execAttempt]
}

type execAttempt struct {
	features map[string]bool
	err      error
}

// prepareExec tries until the exec image runs, as a registry may be down when the server starts.
func (s *server) prepareExec(ctx context.Context) {
	tried := sync.OnceFunc(func() { close(s.exec.tried) })
	defer tried()
	for wait := time.Second; ; wait = min(2*wait, time.Minute) {
		features, err := s.Runner.PrepareExec(ctx)
		if ctx.Err() != nil {
			return
		}
		s.exec.last.Store(&execAttempt{features, err})
		tried()
		if err == nil {
			s.Log.Info("ready")
			return
		}
		s.Log.Error("the exec image cannot run yet", "error", err, "retry_in", wait.String())
		if !pause(ctx, wait) {
			return
		}
	}
}

func (s *server) health(c echo.Context) error {
	return reply(c, http.StatusOK, struct {
		Status        string `json:"status"`
		Version       string `json:"version"`
		UptimeSeconds int64  `json:"uptime_seconds"`
	}{"healthy", version.Version, seconds(time.Since(s.started))})
}

type readiness struct {
	Status  string `json:"status"`
	Message string `json:"message,omitempty"`
}

func (s *server) ready(c echo.Context) error {
	if why := s.whyNotReady(); why != "" {
		return reply(c, http.StatusServiceUnavailable, readiness{"not_ready", why})
	}
	return reply(c, http.StatusOK, readiness{Status: "ready"})
}

func (s *server) whyNotReady() string {
	attempt := s.exec.last.Load()
	if attempt == nil {
		return "the exec image is still being pulled and checked"
	}
	if attempt.err != nil {
		return "the exec image cannot run: " + attempt.err.Error()
	}
	if err := s.Workspaces.Writable(); err != nil {
		return "the data directory is not writable: " + err.Error()
	}
	return ""
}

type capabilities struct {
	Version   string          `json:"version"`
	OS        string          `json:"os"`
	Arch      string          `json:"arch"`
	Limits    limits          `json:"limits"`
	Features  map[string]bool `json:"features"`
	Languages []string        `json:"languages"`
	Isolation isolation       `json:"isolation"`
}

type limits struct {
	MaxUploadBytes        int64 `json:"max_upload_bytes"`
	MaxCommandBytes       int64 `json:"max_command_bytes"`
	MaxAttachments        int   `json:"max_attachments"`
	MaxStdoutBytes        int64 `json:"max_stdout_bytes"`
	MaxOutputFiles        int   `json:"max_output_files"`
	MaxOutputBytes        int64 `json:"max_output_bytes"`
	MaxBatchFiles         int   `json:"max_batch_files"`
	MaxBatchBytes         int64 `json:"max_batch_bytes"`
	QuotaBytes            int64 `json:"quota_bytes"`
	RetentionSeconds      int64 `json:"retention_seconds"`
	DefaultTimeoutSeconds int64 `json:"default_timeout_seconds"`
	MaxTimeoutSeconds     int64 `json:"max_timeout_seconds"`

	MaxRequestBytes int64   `json:"max_request_bytes"`
	MaxConcurrency  int     `json:"max_concurrency"`
	MaxCases        int     `json:"max_cases"`
	MemoryBytes     int64   `json:"memory_bytes"`
	CPUs            float64 `json:"cpus"`
	PidsLimit       int     `json:"pids_limit"`
}

type isolation struct {
	Cgroups  int      `json:"cgroups"`
	Network  string   `json:"network"`
	Insecure []string `json:"insecure"`
}

func (s *server) capabilities(c echo.Context) error {
	cfg := s.Config
	return reply(c, http.StatusOK, capabilities{
		Version: version.Version, OS: runtime.GOOS, Arch: runtime.GOARCH,
		Limits: limits{
			MaxUploadBytes: cfg.MaxUploadBytes, MaxCommandBytes: cfg.MaxCommandBytes, MaxAttachments: cfg.MaxAttachments,
			MaxStdoutBytes: cfg.MaxStdoutBytes, MaxOutputFiles: cfg.MaxOutputFiles, MaxOutputBytes: cfg.MaxOutputBytes,
			MaxBatchFiles: cfg.MaxBatchFiles, MaxBatchBytes: cfg.MaxBatchBytes, QuotaBytes: cfg.QuotaBytes,
			RetentionSeconds:      seconds(cfg.Retention),
			DefaultTimeoutSeconds: seconds(s.timeout(0)), MaxTimeoutSeconds: seconds(cfg.MaxTimeout),
			MaxRequestBytes: cfg.MaxRequestBytes, MaxConcurrency: cfg.MaxConcurrency, MaxCases: cfg.MaxCases,
			MemoryBytes: cfg.Memory, CPUs: cfg.CPUs, PidsLimit: cfg.PidsLimit,
		},
		Features:  s.features(c.Request().Context()),
		Languages: s.Runner.Languages().Names(),
		Isolation: isolation{Cgroups: s.Cgroups, Network: cfg.Network, Insecure: orEmpty(cfg.Insecure)},
	})
}

// features waits long enough for a cached image to be probed, as clients ask once, right at the start.
func (s *server) features(ctx context.Context) map[string]bool {
	select {
	case <-s.exec.tried:
	case <-time.After(2 * time.Second):
	case <-ctx.Done():
	}
	present := map[string]bool{}
	if attempt := s.exec.last.Load(); attempt != nil {
		for name, has := range attempt.features {
			if has {
				present[name] = true
			}
		}
	}
	return present
}

func seconds(d time.Duration) int64 { return int64(d / time.Second) }

// orEmpty keeps a list from being sent as null.
func orEmpty[T any](list []T) []T {
	if list == nil {
		return []T{}
	}
	return list
}
