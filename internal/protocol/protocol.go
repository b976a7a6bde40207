// Package protocol holds the wire types of the task protocol, which openapi.yaml beside it describes.
// This file has what a poller and a platform exchange; submit.go has what the hub adds for submitters.
package protocol

import (
	_ "embed"
	"time"
)

// OpenAPI describes every route of the hub.
//
//go:embed openapi.yaml
var OpenAPI []byte

// The protocol's identity, and the page that explains it.
const (
	Name    = "sandboxd-tasks"
	Version = 1
	Page    = "docs/protocol.md"
)

// Bounds that both sides rely on.
const (
	MaxLogChunk   = 512 << 10
	MaxErrorBytes = 8 << 10
	// AnnounceEvery is how often a poller says that it is there.
	AnnounceEvery = 30 * time.Second
)

// Hello is a platform's answer to the question of what it speaks.
type Hello struct {
	Protocol string `json:"protocol"`
	Version  int    `json:"version"`
}

// Seconds is a duration on the wire. It may have a fraction.
type Seconds float64

// Duration converts s, stopping at a year so that no value overflows.
func (s Seconds) Duration() time.Duration {
	const year = 365 * 24 * 60 * 60
	return time.Duration(float64(max(0, min(s, year))) * float64(time.Second))
}

// Poller is how a poller describes itself.
type Poller struct {
	Description string   `json:"description"`
	Tags        []string `json:"tags"`
	Concurrency int      `json:"concurrency"`
	Version     string   `json:"version"`
}

// Claim asks for one task.
type Claim struct {
	PollerID string   `json:"poller_id"`
	Tags     []string `json:"tags"`
	Wait     Seconds  `json:"wait_seconds"`
}

// Lease is one attempt at a task. Its ID is the only key to that attempt.
type Lease struct {
	ID               string  `json:"id"`
	TTL              Seconds `json:"ttl_seconds"`
	MaxLogBytes      int64   `json:"max_log_bytes"`
	MaxArtifactBytes int64   `json:"max_artifact_bytes"`
	TaskID           string  `json:"task_id"`
	Task             Task    `json:"task"`
}

// Task is the work itself.
type Task struct {
	Command   string     `json:"command"`
	Variables []Variable `json:"variables,omitempty"`
	Timeout   Seconds    `json:"timeout_seconds,omitempty"`
}

// Variable is one of a task's. The value of a secret one is masked in the log.
type Variable struct {
	Name   string `json:"name"`
	Value  string `json:"value"`
	Secret bool   `json:"secret,omitempty"`
}

// Renew extends a lease. The platform may hold its answer for Wait, to report a cancellation at once.
type Renew struct {
	Wait Seconds `json:"wait_seconds"`
}

// Renewed answers Renew.
type Renewed struct {
	Canceled bool `json:"canceled"`
}

// Status is where a task stands.
type Status string

// The statuses. The last three are final.
const (
	Pending  Status = "pending"
	Running  Status = "running"
	Success  Status = "success"
	Failed   Status = "failed"
	Canceled Status = "canceled"
)

// Final reports whether the status can no longer change.
func (s Status) Final() bool {
	return s == Success || s == Failed || s == Canceled
}

// Report ends an attempt.
type Report struct {
	Status   Status `json:"status"`
	ExitCode *int   `json:"exit_code,omitempty"`
	Error    string `json:"error,omitempty"`
	// Interrupted says that the poller ended the attempt, through no fault of the task.
	Interrupted bool `json:"interrupted,omitempty"`
}

// Error is the body of every refusal.
type Error struct {
	Code    string `json:"error"`
	Message string `json:"message"`
}
