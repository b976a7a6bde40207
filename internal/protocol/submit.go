package protocol

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"
	"unicode"
)

// Limits of a submission.
const (
	// MaxTaskBytes leaves room for headers in a message of NATS's default size.
	MaxTaskBytes = 1_000_000
	MaxVariables = 256
	MaxTags      = 16
	MaxTagBytes  = 64
	MaxRetries   = 10
	MaxTimeout   = 24 * time.Hour
)

// Submission is a task, and how it is to be queued.
type Submission struct {
	Task
	Tags []string `json:"tags,omitempty"`
	// Retries is how many more attempts may start after a poller was lost or stopped.
	Retries int `json:"retries,omitempty"`
}

// Validate names the first thing that is wrong with s, apart from its tags.
func (s *Submission) Validate() error {
	switch {
	case strings.TrimSpace(s.Command) == "":
		return errors.New("command is empty: it holds the source code to run")
	case s.Timeout < 0 || s.Timeout.Duration() > MaxTimeout:
		return fmt.Errorf("timeout_seconds must be between 0 and %.0f", MaxTimeout.Seconds())
	case s.Retries < 0 || s.Retries > MaxRetries:
		return fmt.Errorf("retries must be between 0 and %d", MaxRetries)
	case len(s.Variables) > MaxVariables:
		return fmt.Errorf("%d variables are over the limit of %d", len(s.Variables), MaxVariables)
	}
	for i, v := range s.Variables {
		if v.Name == "" || strings.ContainsAny(v.Name, "=\x00") {
			return fmt.Errorf("the name of variable %d is empty, or holds '=' or a NUL", i+1)
		}
		if strings.ContainsRune(v.Value, 0) {
			return fmt.Errorf("the value of variable %.64q holds a NUL", v.Name)
		}
	}
	return nil
}

// CleanTags returns tags in the form in which they are compared: trimmed, lower case, sorted, each once.
func CleanTags(tags []string) ([]string, error) {
	if len(tags) > MaxTags {
		return nil, fmt.Errorf("%d tags are over the limit of %d", len(tags), MaxTags)
	}
	clean := make([]string, 0, len(tags))
	for _, tag := range tags {
		tag = strings.ToLower(strings.TrimSpace(tag))
		if tag == "" || len(tag) > MaxTagBytes || strings.Contains(tag, ",") || strings.ContainsFunc(tag, unicode.IsControl) {
			return nil, fmt.Errorf("tag %.80q must be 1 to %d bytes, with no comma or control character", tag, MaxTagBytes)
		}
		clean = append(clean, tag)
	}
	slices.Sort(clean)
	return slices.Compact(clean), nil
}

// State is a task as its submitter sees it. It never holds the code or the variables.
type State struct {
	ID         string    `json:"id"`
	Status     Status    `json:"status"`
	ExitCode   *int      `json:"exit_code"`
	Error      string    `json:"error,omitempty"`
	ArtifactID string    `json:"artifact_id,omitempty"`
	Tags       []string  `json:"tags"`
	Attempts   int       `json:"attempts"`
	PollerID   string    `json:"poller_id,omitempty"`
	CreatedAt  time.Time `json:"created_at"`
	StartedAt  time.Time `json:"started_at,omitzero"`
	FinishedAt time.Time `json:"finished_at,omitzero"`
}

// TaskList is one page of tasks. Next is the cursor of the following page, if there is one.
type TaskList struct {
	Tasks []State `json:"tasks"`
	Next  string  `json:"next,omitempty"`
}

// KnownPoller is a poller that has announced itself lately.
type KnownPoller struct {
	ID string `json:"id"`
	Poller
	SeenAt time.Time `json:"seen_at"`
}

// PollerList is every known poller.
type PollerList struct {
	Pollers []KnownPoller `json:"pollers"`
}

// Health says that the hub can reach its store.
type Health struct {
	Status  string `json:"status"`
	Version string `json:"version"`
}
