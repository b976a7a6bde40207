package hub

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

// Every stream carries the version of what is stored in it. A hub refuses any other.
const (
	formatKey     = "sandboxhub.format"
	formatVersion = "1"
)

// Subject prefixes. JetStream repeats the headers of what it has stored under the last two.
const (
	queuePrefix    = "sandboxhub.queue."    // + tag set
	recordPrefix   = "sandboxhub.task."     // + task
	logPrefix      = "sandboxhub.log."      // + task.attempt
	artifactPrefix = "sandboxhub.artifact." // + artifact
	pollerPrefix   = "sandboxhub.poller."   // + poller
	queuedPrefix   = "sandboxhub.queued."   // + tag set
	changedPrefix  = "sandboxhub.changed."  // + task, or task.attempt for its log
)

// No stream allows direct reads, as key-value buckets and object stores do: a replica that lags would
// answer them, and a poller would be told that it has no lease.
func (h *Hub) openStreams(ctx context.Context) error {
	retention := h.opts.Retention
	// Output is older than its task's last record, by as long as the task ran.
	outputAge := retention + min(retention, protocol.MaxTimeout)
	h.logs, h.tars = &blobs{js: h.js, prefix: logPrefix}, &blobs{js: h.js, prefix: artifactPrefix}
	h.queue = newQueue(h.js, min(h.opts.Lease, longestOffer), h.opts.Log)

	for _, s := range []struct {
		into   *jetstream.Stream
		prefix string
		config jetstream.StreamConfig
	}{
		{&h.records, recordPrefix, jetstream.StreamConfig{
			Name: "SANDBOXHUB_TASKS", MaxAge: retention, MaxMsgsPerSubject: 1, RePublish: notify(recordPrefix, changedPrefix),
		}},
		{&h.queue.stream, queuePrefix, jetstream.StreamConfig{
			Name: "SANDBOXHUB_QUEUE", MaxAge: retention, RePublish: notify(queuePrefix, queuedPrefix),
			Retention: jetstream.WorkQueuePolicy, MaxMsgs: h.opts.MaxQueued, Discard: jetstream.DiscardNew,
		}},
		{&h.logs.stream, logPrefix, jetstream.StreamConfig{
			Name: "SANDBOXHUB_LOGS", MaxAge: outputAge, RePublish: notify(logPrefix, changedPrefix),
		}},
		{&h.tars.stream, artifactPrefix, jetstream.StreamConfig{Name: "SANDBOXHUB_ARTIFACTS", MaxAge: outputAge}},
		{&h.pollers, pollerPrefix, jetstream.StreamConfig{
			Name: "SANDBOXHUB_POLLERS", MaxAge: 3 * protocol.AnnounceEvery, MaxMsgsPerSubject: 1,
		}},
	} {
		s.config.Subjects = []string{s.prefix + ">"}
		s.config.Replicas = h.replicas()
		s.config.Metadata = map[string]string{formatKey: formatVersion}
		// A cluster that has only just started has no leader yet.
		stream, err := backoff.Retry(ctx, func() (jetstream.Stream, error) { return h.openStream(ctx, s.config) },
			backoff.WithBackOff(backoff.NewConstantBackOff(time.Second)), backoff.WithMaxElapsedTime(2*time.Minute),
			backoff.WithNotify(func(err error, _ time.Duration) { h.opts.Log.Warn("waiting for JetStream", "error", err) }))
		if err != nil {
			return fmt.Errorf("open stream %s: %w", s.config.Name, err)
		}
		*s.into = stream
	}
	return nil
}

func (h *Hub) openStream(ctx context.Context, config jetstream.StreamConfig) (jetstream.Stream, error) {
	stream, err := h.js.Stream(ctx, config.Name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return h.js.CreateStream(ctx, config)
	}
	if err != nil {
		return nil, err
	}
	if found := stream.CachedInfo().Config.Metadata[formatKey]; found != formatVersion {
		return nil, backoff.Permanent(fmt.Errorf(
			"it holds format %q, and this sandboxhub knows only format %s: run the version that wrote it", found, formatVersion))
	}
	return h.js.UpdateStream(ctx, config)
}

func (h *Hub) replicas() int {
	if h.opts.Replicas == 0 && h.conn.ConnectedClusterName() != "" {
		return 3
	}
	return max(h.opts.Replicas, 1)
}

func notify(from, to string) *jetstream.RePublish {
	return &jetstream.RePublish{Source: from + ">", Destination: to + ">", HeadersOnly: true}
}

// scan visits the messages on subject from sequence number first, until visit returns false or there is none.
func scan(ctx context.Context, stream jetstream.Stream, subject string, first uint64, visit func(*jetstream.RawStreamMsg) (bool, error)) error {
	for {
		msg, err := stream.GetMsg(ctx, max(first, 1), jetstream.WithGetMsgSubject(subject))
		if errors.Is(err, jetstream.ErrMsgNotFound) {
			return nil
		}
		if err != nil {
			return err
		}
		if more, err := visit(msg); !more || err != nil {
			return err
		}
		first = msg.Sequence + 1
	}
}

// lostSwap reports whether a compare-and-swap failed because another write came first.
func lostSwap(err error) bool {
	var refusal *jetstream.APIError
	return errors.As(err, &refusal) && (refusal.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequence ||
		refusal.ErrorCode == jetstream.JSErrCodeStreamWrongLastSequenceConstant)
}
