// Package hub is a task queue for pollers: an HTTP front on NATS JetStream that keeps nothing itself.
//
// JetStream delivers a queued task at least once. What makes its code run at most once is the task's
// record, which changes only by compare-and-swap. No process watches over leases: whoever reads a
// record next, for a submitter or on a redelivery, applies the deadlines that have passed.
package hub

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

// Options are the operator's settings. Hubs that share a cluster must have the same ones.
type Options struct {
	APIKey, RunnerToken string
	Lease               time.Duration
	Retention           time.Duration
	QueueTimeout        time.Duration
	MaxQueued           int64
	MaxLogBytes         int64
	MaxArtifactBytes    int64
	// Replicas is how many copies JetStream keeps. Zero means three on a cluster, and one elsewhere.
	Replicas int
	Version  string
	Log      *slog.Logger
}

// Defaults returns the settings that need no choice.
func Defaults() Options {
	return Options{
		Lease:            time.Minute,
		Retention:        7 * 24 * time.Hour,
		QueueTimeout:     24 * time.Hour,
		MaxQueued:        100_000,
		MaxLogBytes:      8 << 20,
		MaxArtifactBytes: 256 << 20,
		Log:              slog.Default(),
	}
}

// Validate names the first setting that cannot work.
func (o *Options) Validate() error {
	switch {
	case o.APIKey == "" || o.RunnerToken == "":
		return errors.New("set SANDBOXHUB_API_KEY for submitters and SANDBOXHUB_RUNNER_TOKEN for pollers (`openssl rand -hex 32` makes one)")
	case o.APIKey == o.RunnerToken:
		return errors.New("SANDBOXHUB_API_KEY and SANDBOXHUB_RUNNER_TOKEN must differ, or every poller could read every task")
	case o.Lease < time.Second:
		return errors.New("--lease must be at least 1s")
	case o.Retention < 2*o.Lease:
		return errors.New("--retention must be at least twice --lease")
	case o.QueueTimeout <= 0:
		return errors.New("--queue-timeout must be above zero")
	case o.MaxQueued <= 0:
		return errors.New("--max-queued must be above zero")
	case o.MaxLogBytes < 1<<10 || o.MaxArtifactBytes < 1<<10:
		return errors.New("--max-log-bytes and --max-artifact-bytes must be at least 1KiB")
	case o.Replicas < 0 || o.Replicas > 5:
		return errors.New("--replicas must be between 1 and 5")
	}
	return nil
}

// Hub serves submitters and pollers from one JetStream account.
type Hub struct {
	opts    Options
	conn    *nats.Conn
	js      jetstream.JetStream
	records jetstream.Stream
	pollers jetstream.Stream
	logs    *blobs
	tars    *blobs
	queue   *queue
	contact *contact
	metrics *metrics

	// open ends with Close, and every wait with it.
	open       context.Context
	stop       context.CancelFunc
	background sync.WaitGroup
}

// Open makes the hub's streams, or takes over those that are there. The options must be valid.
func Open(ctx context.Context, conn *nats.Conn, opts Options) (*Hub, error) {
	js, err := jetstream.New(conn)
	if err != nil {
		return nil, fmt.Errorf("open JetStream: %w", err)
	}
	// A task must fail for want of a poller while its record is still there to say so.
	opts.QueueTimeout = min(opts.QueueTimeout, opts.Retention/2)
	h := &Hub{opts: opts, conn: conn, js: js, contact: newContact(opts.Lease), metrics: newMetrics()}
	h.open, h.stop = context.WithCancel(context.WithoutCancel(ctx))
	if err := h.openStreams(ctx); err != nil {
		h.stop()
		return nil, err
	}
	if err := h.queue.listen(h.open); err != nil {
		h.stop()
		return nil, err
	}
	h.background.Go(func() { h.every(h.contact.probeEvery(), h.probe) })
	h.background.Go(func() { h.every(surveyEvery, h.queue.survey) })
	return h, nil
}

// Close ends every long poll and the background work. Short requests still work until the connection closes.
func (h *Hub) Close() {
	h.stop()
	h.background.Wait()
}

func (h *Hub) every(interval time.Duration, work func(context.Context) error) {
	tick := time.NewTicker(interval)
	defer tick.Stop()
	for {
		select {
		case <-h.open.Done():
			return
		case <-tick.C:
		}
		if err := work(h.open); err != nil && h.open.Err() == nil {
			h.opts.Log.Warn("NATS does not answer", "error", err)
		}
	}
}

// probe reads from the leader of the records, as every call on a lease must.
func (h *Hub) probe(ctx context.Context) error {
	if _, _, err := h.load(ctx, "probe"); !errors.Is(err, errNoTask) {
		return err
	}
	h.contact.made(time.Now())
	return nil
}

// waiting returns a context for a long poll, which also ends when the hub closes.
func (h *Hub) waiting(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	release := context.AfterFunc(h.open, cancel)
	return ctx, func() {
		release()
		cancel()
	}
}
