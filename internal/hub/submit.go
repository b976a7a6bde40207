package hub

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

const maxKeyBytes = 256

// queued is a task's message in the queue.
type queued struct {
	protocol.Submission
	ID        string    `json:"id"`
	Digest    string    `json:"digest"`
	CreatedAt time.Time `json:"created_at"`
}

func (q *queued) firstRecord(message uint64) *record {
	state := protocol.State{ID: q.ID, Status: protocol.Pending, Tags: append([]string{}, q.Tags...), CreatedAt: q.CreatedAt}
	return &record{State: state, Digest: q.Digest, Retries: q.Retries, QueuedAt: q.CreatedAt, Message: message}
}

func (h *Hub) submit(c echo.Context) error {
	ctx := c.Request().Context()
	task, err := readSubmission(c)
	if err != nil {
		return err
	}
	var r *record
	if key := c.Request().Header.Get("Idempotency-Key"); key == "" {
		task.ID = hexDigest([]byte(rand.Text()))
		r, err = h.enqueue(ctx, task)
	} else {
		r, err = h.enqueueOnce(ctx, task, key)
	}
	if err != nil {
		return err
	}
	c.Response().Header().Set(echo.HeaderLocation, "/v1/tasks/"+r.ID)
	return c.JSON(http.StatusCreated, r.State)
}

func readSubmission(c echo.Context) (*queued, error) {
	task := &queued{CreatedAt: now()}
	err := readJSON(c, &task.Submission, protocol.MaxTaskBytes, true)
	if err != nil {
		return nil, err
	}
	if task.Tags, err = protocol.CleanTags(task.Tags); err != nil {
		return nil, badRequest(err)
	}
	if err := task.Validate(); err != nil {
		return nil, badRequest(err)
	}
	return task, nil
}

func hexDigest(data []byte) string {
	return fmt.Sprintf("%.16x", sha256.Sum256(data))
}

// enqueueOnce names the task after its key, so that every hub finds the first call's record.
func (h *Hub) enqueueOnce(ctx context.Context, task *queued, key string) (*record, error) {
	if len(key) > maxKeyBytes {
		return nil, refuse(http.StatusBadRequest, "Idempotency-Key is over the limit of %d bytes", maxKeyBytes)
	}
	content, err := json.Marshal(task.Submission)
	if err != nil {
		return nil, err
	}
	task.ID, task.Digest = hexDigest([]byte(key)), hexDigest(content)
	r, err := h.current(ctx, task.ID)
	if errors.Is(err, errNoTask) {
		r, err = h.enqueue(ctx, task)
	}
	if err == nil && r.Digest != task.Digest {
		return nil, refuse(http.StatusConflict, "this Idempotency-Key belongs to task %s, which has another body", r.ID)
	}
	return r, err
}

// enqueue writes the message before the record. A hub that dies between the two leaves a task that
// runs, as the first claim makes the record; the other order would leave one that is pending for ever.
func (h *Hub) enqueue(ctx context.Context, task *queued) (*record, error) {
	var message bytes.Buffer
	encoder := json.NewEncoder(&message)
	encoder.SetEscapeHTML(false) // or code full of < and > outgrows a message
	if err := encoder.Encode(task); err != nil {
		return nil, err
	}
	ack, err := h.js.Publish(ctx, queuePrefix+setToken(task.Tags), message.Bytes())
	if err != nil {
		return nil, h.queueError(err)
	}
	h.metrics.submitted.Inc()
	h.queue.saw(setToken(task.Tags))
	first := task.firstRecord(ack.Sequence)
	// The task is queued now, so it gets its record even if the submitter has gone.
	ctx = context.WithoutCancel(ctx)
	if err := h.swap(ctx, first, 0); !lostSwap(err) {
		return first, err
	}
	return h.update(ctx, task.ID, first, h.settle)
}

func (h *Hub) queueError(err error) error {
	var refusal *jetstream.APIError
	switch {
	case errors.Is(err, nats.ErrMaxPayload):
		return refuse(http.StatusRequestEntityTooLarge, "the task is over NATS's limit of %d bytes", h.conn.MaxPayload())
	case errors.As(err, &refusal) && strings.Contains(refusal.Description, "maximum messages"):
		// JetStream has one code for every failure to store.
		return refuse(http.StatusTooManyRequests, "%d tasks are pending or running, which is the hub's --max-queued", h.opts.MaxQueued)
	}
	return fmt.Errorf("queue the task: %w", err)
}
