package api

import (
	"mime"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/runner"
)

const (
	eventStreamType = "text/event-stream"
	// heartbeat keeps proxies from closing the stream of a quiet program.
	heartbeat = 15 * time.Second
)

func wantsEvents(r *http.Request) bool {
	for _, header := range r.Header["Accept"] {
		for item := range strings.SplitSeq(header, ",") {
			if media, params, _ := mime.ParseMediaType(item); media == eventStreamType {
				quality, err := strconv.ParseFloat(params["q"], 64)
				return err != nil || quality > 0
			}
		}
	}
	return false
}

// stream runs a job and sends its output as server-sent events.
// The reply begins with the first event, so a job that is refused gets an ordinary error.
func (s *server) stream(c echo.Context, job *runner.Job) error {
	conn := connOf(c.Request())
	events := &eventStream{
		response: c.Response(),
		patience: job.Timeout + s.Config.ClientTimeout,
		hangUp:   func() { _ = conn.Close() },
	}
	texts := []*textEvents{{stream: events, name: "stdout"}, {stream: events, name: "stderr"}, {stream: events, name: "install"}}
	job.Stdout, job.Stderr, job.Progress = texts[0], texts[1], texts[2]

	stop := events.keepAlive()
	defer stop()
	result, err := s.run(c, job)
	stop()
	for _, text := range texts {
		text.flush()
	}
	switch {
	case err == nil:
		events.send("result", result)
	case c.Response().Committed:
		events.send("error", err)
	default:
		return err
	}
	return events.err
}

// eventStream queues nothing: a client that reads slowly holds the program up instead.
type eventStream struct {
	mu       sync.Mutex
	response *echo.Response
	// patience is how much longer, in all, the client may do that. A slot is not its to keep.
	patience time.Duration
	// hangUp closes the connection, which cancels the request and so the job.
	hangUp func()
	err    error
}

func (e *eventStream) send(name string, data any) {
	err := encode(data, func(line []byte) error {
		e.write(slices.Concat([]byte("event: "+name+"\ndata: "), line, []byte("\n")))
		return nil
	})
	if err != nil {
		e.hangUp()
	}
}

func (e *eventStream) write(event []byte) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.err != nil {
		return
	}
	if !e.response.Committed {
		e.response.Header().Set(echo.HeaderContentType, eventStreamType)
		e.response.Header().Set("X-Accel-Buffering", "no") // or nginx holds the events back
	}
	start := time.Now()
	defer time.AfterFunc(e.patience, e.hangUp).Stop()
	if _, e.err = e.response.Write(event); e.err == nil {
		e.err = http.NewResponseController(e.response.Writer).Flush()
	}
	e.patience -= time.Since(start)
}

func (e *eventStream) keepAlive() (stop func()) {
	done := make(chan struct{})
	var running sync.WaitGroup
	running.Go(func() {
		for ticks := time.Tick(heartbeat); ; {
			select {
			case <-ticks:
				e.write([]byte(": running\n\n"))
			case <-done:
				return
			}
		}
	})
	return sync.OnceFunc(func() {
		close(done)
		running.Wait()
	})
}

// textEvents sends what is written to it as events of one name, cut only between characters.
type textEvents struct {
	stream *eventStream
	name   string

	mu      sync.Mutex
	partial []byte
}

// Write never fails: a client that is gone ends the job through its context.
func (t *textEvents) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	text := p
	if len(t.partial) > 0 {
		text = slices.Concat(t.partial, p)
	}
	whole := wholeCharacters(text)
	t.emit(text[:whole])
	t.partial = slices.Clone(text[whole:])
	return len(p), nil
}

func (t *textEvents) flush() {
	t.emit(t.partial)
	t.partial = nil
}

func (t *textEvents) emit(text []byte) {
	if len(text) > 0 {
		t.stream.send(t.name, struct {
			Text string `json:"text"`
		}{string(text)})
	}
}

// wholeCharacters is the length of text without a last character that more bytes could still complete.
func wholeCharacters(text []byte) int {
	for i := len(text) - 1; i >= max(0, len(text)-utf8.UTFMax+1); i-- {
		if utf8.RuneStart(text[i]) && !utf8.FullRune(text[i:]) {
			return i
		}
	}
	return len(text)
}
