package poller

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/version"
)

const (
	callTimeout   = 30 * time.Second
	longestPause  = 5 * time.Second
	maxReplyBytes = 16 << 20
)

var (
	errLeaseLost = errors.New("the platform has taken the lease away")
	errTooLarge  = errors.New("the platform refuses it as too large")
	errStalled   = errors.New("no answer in time")
)

// client calls a platform, which may have several addresses. It keeps to one until that fails.
type client struct {
	http  *http.Client
	urls  []*url.URL
	inUse atomic.Int64
	token string
	log   *slog.Logger
}

func newClient(urls, token string, log *slog.Logger) (*client, error) {
	transport := http.DefaultTransport.(*http.Transport).Clone()
	transport.MaxIdleConnsPerHost = transport.MaxIdleConns
	c := &client{token: token, log: log, http: &http.Client{
		Transport: transport,
		// A redirect would turn a POST into a GET, or carry the token elsewhere.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}}
	for text := range strings.SplitSeq(urls, ",") {
		u, err := url.Parse(strings.TrimSpace(text))
		if err != nil || u.Host == "" || u.Scheme != "http" && u.Scheme != "https" {
			return nil, errors.New("url: want addresses that start with http:// or https://, parted by commas")
		}
		c.urls = append(c.urls, u)
	}
	return c, nil
}

func (c *client) current() *url.URL { return c.urls[c.inUse.Load()] }

// call is one request, which is safe to repeat.
type call struct {
	method, path, query string
	contentType         string
	// body starts the content anew for each try.
	body func() io.Reader
	// anonymous keeps the token from a server that has yet to show what it is.
	anonymous bool
	// timeout bounds the time with no progress, and pause that between tries.
	timeout, pause time.Duration
}

func jsonCall(method, path string, body any) call {
	data, err := json.Marshal(body)
	if err != nil {
		panic(err) // the protocol's types all have a JSON form
	}
	return call{
		method: method, path: path, contentType: "application/json", body: func() io.Reader { return bytes.NewReader(data) },
		timeout: callTimeout, pause: longestPause,
	}
}

type reply struct {
	status int
	header http.Header
	body   []byte
}

// busy reports whether the same call may succeed later.
func (r *reply) busy() bool {
	return r.status >= 500 || r.status == http.StatusTooManyRequests || r.status == http.StatusRequestTimeout
}

// refusal returns nil for a success, and marks as permanent an error that a repeat cannot cure.
func (r *reply) refusal() error {
	if r.status/100 == 2 {
		return nil
	}
	var body protocol.Error
	fromPlatform := json.Unmarshal(r.body, &body) == nil && body.Code != "" && body.Message != ""
	err := fmt.Errorf("status %d", r.status)
	if fromPlatform {
		err = fmt.Errorf("status %d: %.300q", r.status, body.Message)
	}
	switch {
	case r.status == http.StatusGone:
		return backoff.Permanent(errLeaseLost)
	case r.status == http.StatusRequestEntityTooLarge:
		return backoff.Permanent(fmt.Errorf("%w (%w)", errTooLarge, err))
	case r.status == http.StatusUnauthorized || r.status == http.StatusForbidden:
		return backoff.Permanent(fmt.Errorf("the platform refuses this poller's `token` (%w)", err))
	case fromPlatform && !r.busy():
		return backoff.Permanent(err)
	}
	return err // a proxy with nothing behind it may well say 404
}

// do repeats a call until the platform answers it, and decodes that answer into out if there is one.
func (c *client) do(ctx context.Context, call call, out any) error {
	return c.retry(ctx, call.pause, func(base *url.URL) error {
		r, err := c.send(ctx, base, call)
		if err != nil {
			return err
		}
		if err := r.refusal(); err != nil || out == nil || r.status == http.StatusNoContent {
			return err
		}
		if err := json.Unmarshal(r.body, out); err != nil {
			return fmt.Errorf("the answer is not as %s has it: %w", protocol.Page, err)
		}
		return nil
	})
}

// retry calls try until it succeeds or fails for good, with a growing pause and the next address each time.
func (c *client) retry(ctx context.Context, longest time.Duration, try func(base *url.URL) error) error {
	pauses := backoff.NewExponentialBackOff()
	pauses.InitialInterval, pauses.MaxInterval = 50*time.Millisecond, longest
	var used int64
	var warned time.Time
	_, err := backoff.Retry(ctx, func() (struct{}, error) {
		used = c.inUse.Load()
		return struct{}{}, try(c.urls[used])
	}, backoff.WithBackOff(pauses), backoff.WithMaxElapsedTime(0), backoff.WithNotify(func(err error, _ time.Duration) {
		c.inUse.CompareAndSwap(used, (used+1)%int64(len(c.urls)))
		if time.Since(warned) > time.Minute {
			warned = time.Now()
			c.log.Warn("the platform does not answer; trying again", "url", c.urls[used].Redacted(), "error", err)
		}
	}))
	if err == nil && !warned.IsZero() {
		c.log.Info("the platform answers again", "url", c.urls[used].Redacted())
	}
	return err
}

func (c *client) send(ctx context.Context, base *url.URL, call call) (*reply, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	watchdog := time.AfterFunc(call.timeout, func() { cancel(errStalled) })
	defer watchdog.Stop()

	target := base.JoinPath(call.path)
	target.RawQuery = call.query
	var body io.Reader
	if call.body != nil {
		body = call.body()
	}
	req, err := http.NewRequestWithContext(ctx, call.method, target.String(), body)
	if err != nil {
		return nil, backoff.Permanent(err)
	}
	if _, inMemory := body.(*bytes.Reader); body != nil && !inMemory {
		req.Body = progress{req.Body, func() { watchdog.Reset(call.timeout) }}
	}
	req.Header.Set("User-Agent", "sandboxd/"+version.Version)
	if call.contentType != "" {
		req.Header.Set("Content-Type", call.contentType)
	}
	if !call.anonymous {
		req.Header.Set("Authorization", "Bearer "+c.token)
	}
	resp, err := c.http.Do(req)
	if err != nil {
		return nil, errors.Unwrap(err) // less the URL, which can hold a lease
	}
	defer resp.Body.Close()
	data, err := io.ReadAll(io.LimitReader(resp.Body, maxReplyBytes))
	return &reply{resp.StatusCode, resp.Header, data}, err
}

// progress tells of each read, so that an upload may take as long as it keeps moving.
type progress struct {
	io.ReadCloser
	made func()
}

func (p progress) Read(b []byte) (int, error) {
	p.made()
	return p.ReadCloser.Read(b)
}
