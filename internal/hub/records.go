package hub

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

// recheckEvery bounds a wait for what sends no notice: a deadline that passes, or a notice lost in an outage.
const recheckEvery = time.Second

func now() time.Time { return time.Now().UTC() }

// load returns a task's record and its revision.
func (h *Hub) load(ctx context.Context, id string) (*record, uint64, error) {
	if !validName(id) {
		return nil, 0, errNoTask
	}
	msg, err := h.records.GetLastMsgForSubject(ctx, recordPrefix+id)
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return nil, 0, errNoTask
	}
	if err != nil {
		return nil, 0, fmt.Errorf("read task %s: %w", id, err)
	}
	r, err := decodeRecord(msg)
	return r, msg.Sequence, err
}

func decodeRecord(msg *jetstream.RawStreamMsg) (*record, error) {
	var r record
	if err := json.Unmarshal(msg.Data, &r); err != nil {
		return nil, fmt.Errorf("decode %s: %w", msg.Subject, err)
	}
	return &r, nil
}

// swap stores r if the record is still at revision, where zero means that there is none.
func (h *Hub) swap(ctx context.Context, r *record, revision uint64) error {
	data, err := json.Marshal(r)
	if err == nil {
		_, err = h.js.Publish(ctx, recordPrefix+r.ID, data, jetstream.WithExpectLastSequencePerSubject(revision))
	}
	if err == nil {
		return nil
	}
	if !lostSwap(err) && ctx.Err() == nil {
		h.contact.broken(time.Now())
	}
	return fmt.Errorf("write task %s: %w", r.ID, err)
}

// update applies change to a task's record, again if another write came first, and returns the outcome.
// With no record yet, it starts from first, if that is given.
func (h *Hub) update(ctx context.Context, id string, first *record, change func(*record) error) (*record, error) {
	for {
		before, revision, err := h.load(ctx, id)
		if errors.Is(err, errNoTask) && first != nil {
			before, err = first, nil
		}
		if err != nil {
			return nil, err
		}
		after := *before
		if err := change(&after); err != nil {
			return nil, err
		}
		if revision != 0 && reflect.DeepEqual(before, &after) {
			return before, nil
		}
		if err := h.swap(ctx, &after, revision); lostSwap(err) {
			continue
		} else if err != nil {
			return nil, err
		}
		if after.Status != before.Status {
			h.moved(ctx, &after)
		}
		return &after, nil
	}
}

// moved brings the queue in line with a new status. If that fails, the message's next delivery does it.
func (h *Hub) moved(ctx context.Context, r *record) {
	h.metrics.statuses.WithLabelValues(string(r.Status)).Inc()
	var err error
	switch {
	case r.Status == protocol.Running:
	case r.Status == protocol.Pending:
		err = h.conn.Publish(r.Receipt, []byte("-NAK"))
	case r.Receipt != "":
		err = h.conn.Publish(r.Receipt, []byte("+ACK"))
	default:
		err = h.queue.stream.DeleteMsg(ctx, r.Message)
	}
	if err != nil {
		h.opts.Log.Warn("could not update the queue", "task", r.ID, "error", err)
	}
}

// settle applies the deadlines that have passed.
func (h *Hub) settle(r *record) error {
	if h.contact.steady(time.Now()) {
		r.expireLease(now())
	}
	r.expireWait(now(), h.opts.QueueTimeout)
	return nil
}

// current returns a task as it stands now.
func (h *Hub) current(ctx context.Context, id string) (*record, error) {
	return h.update(ctx, id, nil, h.settle)
}

// watch shows look the task now and after each change, to its log too if withLog is set. It returns what
// it saw last, once look is done, limit has passed, or the hub closes.
func (h *Hub) watch(ctx context.Context, id string, withLog bool, limit time.Duration, look func(*record) (done bool, err error)) (*record, error) {
	if !validName(id) {
		return nil, errNoTask
	}
	wait, cancel := h.waiting(ctx, limit)
	defer cancel()
	changed := make(chan struct{}, 1)
	subjects := []string{changedPrefix + id}
	if withLog {
		subjects = append(subjects, changedPrefix+id+".*")
	}
	for _, subject := range subjects {
		if err := subscribe(wait, h.conn, subject, func(*nats.Msg) { signal(changed) }); err != nil {
			return nil, err
		}
	}
	for {
		r, err := h.current(ctx, id)
		if err != nil {
			return nil, err
		}
		if done, err := look(r); done || err != nil {
			return r, err
		}
		select {
		case <-changed:
		case <-time.After(recheckEvery):
		case <-wait.Done():
			return r, nil
		}
	}
}

// subscribe calls handle for each message on subject until ctx ends.
func subscribe(ctx context.Context, conn *nats.Conn, subject string, handle nats.MsgHandler) error {
	sub, err := conn.Subscribe(subject, handle)
	if err != nil {
		return fmt.Errorf("subscribe to %s: %w", subject, err)
	}
	// It fails only on a closed connection, which has no subscriptions.
	context.AfterFunc(ctx, func() { _ = sub.Unsubscribe() })
	return nil
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// A stream reads forwards only, so a list goes back through it by windows. A page looks at only so many.
const (
	listWindow  = 256
	listWindows = 32
)

// list returns up to limit tasks of a status, or of any, whose last change came before the cursor.
func (h *Hub) list(ctx context.Context, status protocol.Status, cursor uint64, limit int) (*protocol.TaskList, error) {
	info, err := h.records.Info(ctx)
	if err != nil {
		return nil, fmt.Errorf("list tasks: %w", err)
	}
	bounds := info.State
	page := &protocol.TaskList{Tasks: []protocol.State{}}
	cursor = min(cursor, bounds.LastSeq+1)
	for n := 0; n < listWindows && cursor > bounds.FirstSeq && len(page.Tasks) < limit; n++ {
		window, err := h.window(ctx, cursor)
		if err != nil {
			return nil, fmt.Errorf("list tasks: %w", err)
		}
		cursor -= min(cursor, listWindow)
		for _, msg := range slices.Backward(window) {
			state, err := h.listed(ctx, msg)
			if err != nil {
				return nil, err
			}
			if status == "" || state.Status == status {
				page.Tasks = append(page.Tasks, *state)
			}
			if len(page.Tasks) == limit {
				cursor = msg.Sequence
				break
			}
		}
	}
	if bounds.Msgs > 0 && cursor > bounds.FirstSeq {
		page.Next = strconv.FormatUint(cursor, 10)
	}
	return page, nil
}

func (h *Hub) window(ctx context.Context, end uint64) (window []*jetstream.RawStreamMsg, err error) {
	err = scan(ctx, h.records, recordPrefix+"*", end-min(end, listWindow), func(msg *jetstream.RawStreamMsg) (bool, error) {
		if msg.Sequence < end {
			window = append(window, msg)
		}
		return msg.Sequence < end, nil
	})
	return window, err
}

// listed returns the state in msg, or the one that a deadline has since led to.
func (h *Hub) listed(ctx context.Context, msg *jetstream.RawStreamMsg) (*protocol.State, error) {
	r, err := decodeRecord(msg)
	if err != nil {
		return nil, err
	}
	stored := r.Status
	if err = h.settle(r); err == nil && r.Status != stored {
		r, err = h.current(ctx, r.ID)
	}
	if err != nil {
		return nil, err
	}
	return &r.State, nil
}
