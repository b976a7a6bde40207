package hub

import (
	"crypto/subtle"
	"fmt"
	"strings"
	"time"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

// record is all that is known of a task, but for its code and variables. Those are in the queue's
// message alone, and go with it when the task ends.
type record struct {
	protocol.State
	Digest   string    `json:"digest"`
	Retries  int       `json:"retries"`
	QueuedAt time.Time `json:"queued_at"`
	// Message is the task's sequence number in the queue, and Receipt the subject that acknowledges it.
	Message uint64 `json:"message"`
	Receipt string `json:"receipt,omitempty"`
	// Lease is the latest offer. It outlives the task, so that a repeated report is recognised.
	Lease     string    `json:"lease,omitempty"`
	Expires   time.Time `json:"expires,omitzero"`
	Canceling bool      `json:"canceling,omitempty"`
	// Upload becomes the ArtifactID if the attempt succeeds.
	Upload      string `json:"upload,omitempty"`
	UploadBytes int64  `json:"upload_bytes,omitempty"`
}

func (r *record) offeredAs(lease string) bool {
	return subtle.ConstantTimeCompare([]byte(r.Lease), []byte(lease)) == 1
}

// heldBy is the fence: it fails unless lease is that of the attempt now running.
func (r *record) heldBy(lease string) error {
	if r.Status != protocol.Running || !r.offeredAs(lease) {
		return errLeaseLost
	}
	return nil
}

func (r *record) logName() string {
	return fmt.Sprintf("%s.%d", r.ID, r.Attempts)
}

func (r *record) start(lease string, now time.Time, ttl time.Duration) error {
	if r.Status == protocol.Pending && r.offeredAs(lease) {
		r.Status, r.StartedAt, r.Expires = protocol.Running, now, now.Add(ttl)
		r.Attempts++
	}
	return r.heldBy(lease)
}

func (r *record) finish(lease string, report protocol.Report, now time.Time) error {
	if r.Status.Final() && r.offeredAs(lease) {
		return nil
	}
	if err := r.heldBy(lease); err != nil {
		return err
	}
	if report.Interrupted {
		r.interrupt(report.Error, now)
	} else {
		r.end(report, now)
	}
	return nil
}

func (r *record) cancel(now time.Time) {
	if r.Status == protocol.Pending {
		r.Lease = ""
		r.end(protocol.Report{Status: protocol.Canceled}, now)
	}
	if r.Status == protocol.Running {
		r.Canceling = true
	}
}

// expireLease takes the task from a poller that has stopped renewing.
func (r *record) expireLease(now time.Time) {
	if r.Status == protocol.Running && now.After(r.Expires) {
		r.Lease = ""
		r.interrupt(fmt.Sprintf("Lost poller %s: its lease ran out after the task had started", r.PollerID), now)
	}
}

// expireWait fails a task that no poller has started within limit.
func (r *record) expireWait(now time.Time, limit time.Duration) {
	if r.Status == protocol.Pending && now.Sub(r.QueuedAt) > limit {
		r.Lease = ""
		text := fmt.Sprintf("No poller with the tags [%s] took the task within %s", strings.Join(r.Tags, ", "), limit)
		r.end(protocol.Report{Status: protocol.Failed, Error: text}, now)
	}
}

// interrupt ends an attempt that did not run its course. The task is queued again only if it asked for that.
func (r *record) interrupt(cause string, now time.Time) {
	switch {
	case r.Canceling:
		r.end(protocol.Report{Status: protocol.Canceled}, now)
	case r.Attempts <= r.Retries:
		r.Status, r.QueuedAt, r.Lease, r.Upload = protocol.Pending, now, "", ""
	default:
		r.end(protocol.Report{Status: protocol.Failed, Error: cause}, now)
	}
}

func (r *record) end(report protocol.Report, now time.Time) {
	r.Status, r.ExitCode, r.Error, r.FinishedAt = report.Status, report.ExitCode, report.Error, now
	if r.Status == protocol.Success {
		r.ArtifactID = r.Upload
	}
}
