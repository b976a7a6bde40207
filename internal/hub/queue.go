package hub

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

const (
	// longestOffer is how long a poller has to start a task before it is offered again.
	longestOffer = 10 * time.Second
	pullFor      = 5 * time.Second
	surveyEvery  = 5 * time.Second
	// forgetAfter is how long a hub keeps asking for a tag set that has no tasks.
	forgetAfter = 10 * time.Minute
)

// queue brings waiting claims together with JetStream's deliveries.
//
// Consumers of a work queue cannot overlap, so each set of tags has a subject and a consumer, and a
// claim waits on every set that its poller covers. A hub has at most one pull open for each set, which
// all its claims share, and never abandons it: a message in flight would sit out a whole offer.
type queue struct {
	js     jetstream.JetStream
	stream jetstream.Stream
	offer  time.Duration
	log    *slog.Logger

	mu     sync.Mutex
	sets   map[string]*tagSet
	claims []*claim // the oldest first
	length uint64
}

type tagSet struct {
	subject string
	tags    []string

	// Guarded by queue.mu.
	consumer jetstream.Consumer
	pulling  bool
	seen     time.Time
}

type claim struct {
	tags []string
	got  chan jetstream.Msg
}

func (c *claim) covers(set *tagSet) bool {
	return !slices.ContainsFunc(set.tags, func(tag string) bool { return !slices.Contains(c.tags, tag) })
}

func newQueue(js jetstream.JetStream, offer time.Duration, log *slog.Logger) *queue {
	return &queue{js: js, offer: offer, log: log, sets: map[string]*tagSet{}}
}

// setToken spells clean tags as one word of a subject, so that the queue itself says which sets there are.
func setToken(tags []string) string {
	return "t" + base64.RawURLEncoding.EncodeToString([]byte(strings.Join(tags, ",")))
}

// listen learns of the tag sets that have tasks now, and of new ones as they come.
func (q *queue) listen(ctx context.Context) error {
	err := subscribe(ctx, q.js.Conn(), queuedPrefix+"*", func(msg *nats.Msg) { q.saw(strings.TrimPrefix(msg.Subject, queuedPrefix)) })
	if err != nil {
		return err
	}
	return q.survey(ctx)
}

// survey makes up for notices that were missed, and forgets the sets that are out of use.
func (q *queue) survey(ctx context.Context) error {
	info, err := q.stream.Info(ctx, jetstream.WithSubjectFilter(queuePrefix+"*"))
	if err != nil {
		return fmt.Errorf("survey the queue: %w", err)
	}
	for subject := range info.State.Subjects {
		q.saw(strings.TrimPrefix(subject, queuePrefix))
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.length = info.State.Msgs
	for token, set := range q.sets {
		if time.Since(set.seen) > forgetAfter {
			delete(q.sets, token)
		}
	}
	return nil
}

func (q *queue) saw(token string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	set := q.sets[token]
	if set == nil {
		tags, err := base64.RawURLEncoding.DecodeString(token[1:])
		if err != nil {
			return // no hub wrote it
		}
		set = &tagSet{subject: queuePrefix + token, tags: strings.FieldsFunc(string(tags), func(r rune) bool { return r == ',' })}
		q.sets[token] = set
	}
	set.seen = time.Now()
	q.pullIfWanted(set)
}

// next returns a delivery for a poller with these tags, or nil if none comes before wait ends.
func (q *queue) next(ctx, wait context.Context, tags []string) jetstream.Msg {
	c := &claim{tags: tags, got: make(chan jetstream.Msg, 1)}
	// In random order, so that a backlog in one set does not starve another.
	idle := q.idleSets(c)
	rand.Shuffle(len(idle), func(i, j int) { idle[i], idle[j] = idle[j], idle[i] })
	for _, set := range idle {
		if msg, _ := q.fetch(ctx, set, false); msg != nil { // the pull that follows reports errors
			return msg
		}
	}

	q.mu.Lock()
	q.claims = append(q.claims, c)
	for _, set := range q.sets {
		if c.covers(set) {
			q.pullIfWanted(set)
		}
	}
	q.mu.Unlock()
	select {
	case msg := <-c.got:
		return msg
	case <-wait.Done():
		return q.withdraw(c)
	}
}

// idleSets returns the sets that c covers and that may have a backlog: one with an open pull has none.
func (q *queue) idleSets(c *claim) (idle []*tagSet) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, set := range q.sets {
		if !set.pulling && c.covers(set) {
			idle = append(idle, set)
		}
	}
	return idle
}

// withdraw ends a claim, and returns what it was handed at the last moment.
func (q *queue) withdraw(c *claim) jetstream.Msg {
	q.mu.Lock()
	defer q.mu.Unlock()
	i := slices.Index(q.claims, c)
	if i < 0 {
		return <-c.got
	}
	q.claims = slices.Delete(q.claims, i, i+1)
	return nil
}

// firstClaim returns the index of the oldest claim that covers set, or -1. The caller holds mu.
func (q *queue) firstClaim(set *tagSet) int {
	return slices.IndexFunc(q.claims, func(c *claim) bool { return c.covers(set) })
}

// pullIfWanted opens a pull if a claim waits for set. The caller holds mu.
func (q *queue) pullIfWanted(set *tagSet) {
	if !set.pulling && q.firstClaim(set) >= 0 {
		set.pulling = true
		go q.pull(set)
	}
}

func (q *queue) pull(set *tagSet) {
	msg, err := q.fetch(context.Background(), set, true)
	if err != nil && !q.js.Conn().IsClosed() {
		q.log.Warn("could not pull from the queue", "tags", set.tags, "error", err)
		time.Sleep(recheckEvery)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	set.pulling = false
	if i := q.firstClaim(set); msg != nil && i >= 0 {
		q.claims[i].got <- msg
		q.claims = slices.Delete(q.claims, i, i+1)
	} else if msg != nil {
		_ = msg.Nak() // if this is lost, the offer runs out
	}
	if time.Since(set.seen) <= forgetAfter {
		q.pullIfWanted(set)
	}
}

// fetch returns the next message of set, or nil if there is none.
func (q *queue) fetch(ctx context.Context, set *tagSet, wait bool) (jetstream.Msg, error) {
	consumer, err := q.consumer(ctx, set)
	if err != nil {
		return nil, err
	}
	var batch jetstream.MessageBatch
	if wait {
		batch, err = consumer.Fetch(1, jetstream.FetchMaxWait(pullFor))
	} else {
		batch, err = consumer.FetchNoWait(1)
	}
	if err != nil {
		return nil, err
	}
	msg := <-batch.Messages()
	if err := batch.Error(); msg == nil && err != nil && !errors.Is(err, jetstream.ErrConsumerLeadershipChanged) {
		q.setConsumer(set, nil) // JetStream may have removed it as unused
		return nil, err
	}
	return msg, nil
}

func (q *queue) consumer(ctx context.Context, set *tagSet) (jetstream.Consumer, error) {
	q.mu.Lock()
	consumer := set.consumer
	q.mu.Unlock()
	if consumer != nil {
		return consumer, nil
	}
	consumer, err := q.stream.CreateOrUpdateConsumer(ctx, jetstream.ConsumerConfig{
		Durable:           fmt.Sprintf("%.12x", sha256.Sum256([]byte(set.subject))),
		Description:       "tags: " + strings.Join(set.tags, ","),
		FilterSubject:     set.subject,
		AckWait:           q.offer,
		MaxAckPending:     -1,
		InactiveThreshold: 2 * forgetAfter,
	})
	if err == nil {
		q.setConsumer(set, consumer)
	}
	return consumer, err
}

func (q *queue) setConsumer(set *tagSet, consumer jetstream.Consumer) {
	q.mu.Lock()
	defer q.mu.Unlock()
	set.consumer = consumer
}

// stats returns the tasks that were queued or running at the last survey, and the claims that wait here.
func (q *queue) stats() (length uint64, claims int) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.length, len(q.claims)
}
