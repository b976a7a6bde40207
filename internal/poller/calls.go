package poller

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

// hello waits for the platform to be up, and fails if what answers is something else.
func (c *client) hello(ctx context.Context) error {
	call := call{method: http.MethodGet, path: "v1/protocol", anonymous: true, timeout: 10 * time.Second}
	return c.retry(ctx, longestPause, func(base *url.URL) error {
		foreign := func(cause error) error {
			return backoff.Permanent(fmt.Errorf(
				"%s does not speak sandboxd's task protocol (GET /v1/protocol: %w): point `url` at a sandboxhub, or see %s",
				base.Redacted(), cause, protocol.Page))
		}
		r, err := c.send(ctx, base, call)
		var untrusted *tls.CertificateVerificationError
		var hello protocol.Hello
		switch {
		case errors.As(err, &untrusted):
			return backoff.Permanent(fmt.Errorf("%s: %w (SSL_CERT_FILE names a private CA)", base.Redacted(), err))
		case err != nil && !unreachable(err):
			return foreign(err)
		case err != nil:
			return fmt.Errorf("%w; it must speak %s", err, protocol.Page)
		case r.busy() && r.status != http.StatusNotImplemented:
			return fmt.Errorf("status %d; it must speak %s", r.status, protocol.Page)
		case r.header.Get("Location") != "":
			return foreign(fmt.Errorf("a redirect to %.200q", r.header.Get("Location")))
		case r.status != http.StatusOK || json.Unmarshal(r.body, &hello) != nil || hello.Protocol != protocol.Name:
			return foreign(fmt.Errorf("status %d, %.80q", r.status, r.body))
		case hello.Version != protocol.Version:
			return foreign(fmt.Errorf("version %d, where this sandboxd has %d", hello.Version, protocol.Version))
		}
		return nil
	})
}

// unreachable tells no answer from one that is not HTTP.
func unreachable(err error) bool {
	var network net.Error
	return errors.As(err, &network) || errors.Is(err, errStalled) || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

func (c *client) announce(ctx context.Context, id string, self protocol.Poller) error {
	return c.do(ctx, jsonCall(http.MethodPut, "v1/pollers/"+id, self), nil)
}

// claim returns nil if no task came.
func (c *client) claim(ctx context.Context, claim protocol.Claim) (*protocol.Lease, error) {
	call := jsonCall(http.MethodPost, "v1/leases", claim)
	call.timeout += claim.Wait.Duration()
	var lease *protocol.Lease
	if err := c.do(ctx, call, &lease); err != nil {
		return nil, fmt.Errorf("ask for a task: %w", err)
	}
	if lease != nil && (lease.ID == "" || lease.TTL < 1 || lease.MaxLogBytes < minLogBytes || lease.MaxArtifactBytes < 1) {
		return nil, fmt.Errorf("the platform's lease lacks a valid id, ttl_seconds, max_log_bytes or max_artifact_bytes: see %s", protocol.Page)
	}
	return lease, nil
}

// held makes the calls that belong to one lease.
type held struct {
	client *client
	*protocol.Lease
}

func (h held) renewEvery() time.Duration { return min(h.TTL.Duration()/3, claimWait) }

func (h held) do(ctx context.Context, step string, call call, out any) error {
	call.path = "v1/leases/" + url.PathEscape(h.ID) + "/" + step
	// Several tries must fit in what is left of the lease.
	call.pause = min(h.TTL.Duration()/12, longestPause)
	return h.client.do(ctx, call, out)
}

func (h held) start(ctx context.Context) error {
	return h.do(ctx, "start", call{method: http.MethodPost, timeout: min(max(h.renewEvery(), longestPause), callTimeout)}, nil)
}

func (h held) renew(ctx context.Context) (canceled bool, err error) {
	call := jsonCall(http.MethodPost, "", protocol.Renew{Wait: protocol.Seconds(h.renewEvery().Seconds())})
	call.timeout = 2 * h.renewEvery()
	var renewed protocol.Renewed
	err = h.do(ctx, "renew", call, &renewed)
	return renewed.Canceled, err
}

func (h held) appendLog(ctx context.Context, offset int64, data []byte) error {
	return h.do(ctx, "log", call{
		method: http.MethodPut, query: "offset=" + strconv.FormatInt(offset, 10), timeout: callTimeout,
		contentType: "application/octet-stream", body: func() io.Reader { return bytes.NewReader(data) },
	}, nil)
}

func (h held) putArtifact(ctx context.Context, tar func() io.Reader) error {
	return h.do(ctx, "artifact", call{method: http.MethodPut, contentType: "application/x-tar", body: tar, timeout: callTimeout}, nil)
}

func (h held) finish(ctx context.Context, report protocol.Report) error {
	return h.do(ctx, "finish", jsonCall(http.MethodPost, "", report), nil)
}
