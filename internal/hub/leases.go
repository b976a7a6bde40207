package hub

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

func newID(task string) string { return task + "-" + rand.Text() }

func (h *Hub) claim(c echo.Context) error {
	ctx := c.Request().Context()
	var claim protocol.Claim
	if err := readJSON(c, &claim, maxCallBytes, false); err != nil {
		return err
	}
	tags, err := checkPoller(claim.PollerID, claim.Tags)
	if err != nil {
		return err
	}
	wait, cancel := h.waiting(ctx, min(claim.Wait.Duration(), maxWait))
	defer cancel()
	for {
		msg := h.queue.next(ctx, wait, tags)
		if msg == nil {
			return c.NoContent(http.StatusNoContent)
		}
		lease, err := h.offer(ctx, msg, claim.PollerID)
		if err != nil {
			return errors.Join(err, msg.Nak())
		}
		if lease != nil {
			return c.JSON(http.StatusOK, lease)
		}
	}
}

// offer makes a lease of a delivery. It returns none if the task needs no poller now.
func (h *Hub) offer(ctx context.Context, msg jetstream.Msg, poller string) (*protocol.Lease, error) {
	var task queued
	meta, err := msg.Metadata()
	if err = errors.Join(err, json.Unmarshal(msg.Data(), &task)); err != nil || !validName(task.ID) {
		h.opts.Log.Error("dropped a message that is no task from the queue", "subject", msg.Subject(), "error", err)
		return nil, msg.Term()
	}
	lease := newID(task.ID)
	r, err := h.update(ctx, task.ID, task.firstRecord(meta.Sequence.Stream), func(r *record) error {
		err := h.settle(r)
		if r.Status == protocol.Pending && r.Digest == task.Digest {
			r.Lease, r.PollerID, r.Receipt = lease, poller, msg.Reply()
		}
		return err
	})
	switch {
	case err != nil:
		return nil, err
	case r.Status.Final() || r.Digest != task.Digest: // the second lost a race for an idempotency key
		return nil, msg.Ack()
	case r.Status == protocol.Running: // the message comes back until the task ends, in case its poller dies
		return nil, msg.NakWithDelay(max(time.Until(r.Expires), recheckEvery))
	}
	return &protocol.Lease{
		ID: lease, TTL: protocol.Seconds(h.opts.Lease.Seconds()), TaskID: task.ID, Task: task.Task,
		MaxLogBytes: h.opts.MaxLogBytes, MaxArtifactBytes: h.opts.MaxArtifactBytes,
	}, nil
}

// underLease changes the record that the request's lease names. It applies no deadline: a poller that
// is late, but whose task nobody has taken away, may carry on.
func (h *Hub) underLease(c echo.Context, change func(r *record, lease string) error) (*record, error) {
	lease := c.Param("lease")
	r, err := h.update(c.Request().Context(), taskOf(lease), nil, func(r *record) error { return change(r, lease) })
	if errors.Is(err, errNoTask) {
		return nil, errLeaseLost
	}
	return r, err
}

func noContent(c echo.Context, err error) error {
	if err != nil {
		return err
	}
	return c.NoContent(http.StatusNoContent)
}

func (h *Hub) start(c echo.Context) error {
	_, err := h.underLease(c, func(r *record, lease string) error { return r.start(lease, now(), h.opts.Lease) })
	return noContent(c, err)
}

func (h *Hub) renew(c echo.Context) error {
	var renew protocol.Renew
	if err := readJSON(c, &renew, maxCallBytes, false); err != nil {
		return err
	}
	r, err := h.underLease(c, func(r *record, lease string) error {
		r.Expires = now().Add(h.opts.Lease)
		return r.heldBy(lease)
	})
	if err != nil {
		return err
	}
	r, err = h.watch(c.Request().Context(), r.ID, false, min(renew.Wait.Duration(), h.opts.Lease/2), func(r *record) (bool, error) {
		return r.Canceling, r.heldBy(c.Param("lease"))
	})
	if err != nil {
		return err
	}
	return c.JSON(http.StatusOK, protocol.Renewed{Canceled: r.Canceling})
}

func (h *Hub) appendLog(c echo.Context) error {
	offset, err := wholeParam(c, "offset", -1)
	if err != nil || offset < 0 {
		return refuse(http.StatusBadRequest, "offset must give the body's place in the log, in bytes")
	}
	data, err := readBody(c, protocol.MaxLogChunk)
	if err != nil {
		return err
	}
	r, err := h.underLease(c, (*record).heldBy)
	if err != nil {
		return err
	}
	if offset > h.opts.MaxLogBytes-int64(len(data)) {
		return refuse(http.StatusRequestEntityTooLarge, "the log is over the limit of %d bytes", h.opts.MaxLogBytes)
	}
	return noContent(c, h.logs.writeAt(c.Request().Context(), r.logName(), offset, data))
}

// putArtifact stores each upload under a new name, and only then points the record at it.
func (h *Hub) putArtifact(c echo.Context) error {
	ctx := c.Request().Context()
	r, err := h.underLease(c, (*record).heldBy)
	if err != nil {
		return err
	}
	body, err := limitBody(c, h.opts.MaxArtifactBytes)
	if err != nil {
		return err
	}
	upload := newID(r.ID)
	size, err := h.tars.put(ctx, upload, body)
	if err != nil {
		h.discard(ctx, upload)
		return err
	}
	var replaced string
	_, err = h.underLease(c, func(r *record, lease string) error {
		replaced, r.Upload, r.UploadBytes = r.Upload, upload, size
		return r.heldBy(lease)
	})
	if err == nil && replaced != "" {
		h.discard(ctx, replaced)
	}
	return noContent(c, err)
}

// discard frees an upload that no task will name. Retention does so later if this fails.
func (h *Hub) discard(ctx context.Context, upload string) {
	if err := h.tars.remove(context.WithoutCancel(ctx), upload); err != nil {
		h.opts.Log.Warn("could not remove an unused upload", "artifact", upload, "error", err)
	}
}

func (h *Hub) finish(c echo.Context) error {
	var report protocol.Report
	if err := readJSON(c, &report, maxCallBytes, false); err != nil {
		return err
	}
	if !report.Status.Final() {
		return refuse(http.StatusBadRequest, "status must be success, failed or canceled, not %.40q", report.Status)
	}
	if len(report.Error) > protocol.MaxErrorBytes {
		return refuse(http.StatusRequestEntityTooLarge, "error is over the limit of %d bytes", protocol.MaxErrorBytes)
	}
	_, err := h.underLease(c, func(r *record, lease string) error { return r.finish(lease, report, now()) })
	return noContent(c, err)
}
