package imagefs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"
)

// endpoint is a registry, or a mirror of one.
type endpoint struct {
	host string
	// prefix goes before a repository's name, and ends in a slash unless it is empty.
	prefix    string
	mirror    bool
	plainHTTP bool
}

func parseMirrors(mirrors map[string][]string) (map[string][]endpoint, error) {
	parsed := map[string][]endpoint{}
	for registry, addresses := range mirrors {
		for _, address := range addresses {
			if !strings.Contains(address, "://") {
				address = "https://" + address
			}
			u, err := url.Parse(address)
			// The address is not repeated, as it may hold a password.
			if err != nil || u.Host == "" || u.User != nil || u.Scheme != "https" && u.Scheme != "http" {
				return nil, fmt.Errorf("registry_mirrors: a mirror of %s is not [http://]host[:port][/prefix] (credentials go in Docker's config.json)", registry)
			}
			prefix := strings.TrimLeft(strings.TrimRight(u.Path, "/")+"/", "/")
			e := endpoint{host: u.Host, prefix: strings.TrimPrefix(prefix, "v2/"), mirror: true, plainHTTP: u.Scheme == "http"}
			parsed[canonicalRegistry(registry)] = append(parsed[canonicalRegistry(registry)], e)
		}
	}
	return parsed, nil
}

// allowsHTTP is true on loopback, and where the operator wrote http://. The library would also fall
// back to it for private addresses, where anyone on the path could then swap an image.
func (e endpoint) allowsHTTP() bool {
	host := (&url.URL{Host: e.host}).Hostname()
	addr, err := netip.ParseAddr(host)
	return e.plainHTTP || host == "localhost" || err == nil && addr.IsLoopback()
}

var errStalled = errors.New("the registry stopped answering")

// wire carries every request of one pull, under the library's authentication: it decides how each
// is dialled, and bounds how long and how much the other side may take.
type wire struct {
	endpoint     endpoint
	stallTimeout time.Duration
	direct       *http.Transport
	// guarded is for everything but a mirror's own host, which is the operator's choice.
	guarded *http.Transport
}

func newWire(e endpoint, pull Pull, stallTimeout time.Duration) *wire {
	w := &wire{endpoint: e, stallTimeout: stallTimeout}
	w.direct = &http.Transport{Proxy: http.ProxyFromEnvironment, DialContext: new(net.Dialer).DialContext}
	w.guarded = w.direct
	if pull.Dial != nil {
		w.guarded = &http.Transport{DialContext: pull.Dial}
	}
	for _, t := range []*http.Transport{w.direct, w.guarded} {
		t.DisableCompression = true
		t.MaxIdleConnsPerHost = layersAtOnce
		t.MaxResponseHeaderBytes = 1 << 20
	}
	return w
}

// close also ends the connections that are still being made.
func (w *wire) close() {
	w.direct.CloseIdleConnections()
	w.guarded.CloseIdleConnections()
}

// blobRequest is a context key for requests whose answer the caller bounds.
type blobRequest struct{}

func (w *wire) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" && !w.endpoint.allowsHTTP() {
		return nil, fmt.Errorf("plain HTTP to %s is refused (give an http:// address in registry_mirrors to allow it)", req.URL.Host)
	}
	transport := w.guarded
	if w.endpoint.mirror && req.URL.Host == w.endpoint.host {
		transport = w.direct
	}
	ctx, cancel := context.WithCancelCause(req.Context())
	// The clock runs only while we wait for the registry, not while it waits for us.
	clock := time.AfterFunc(w.stallTimeout, func() { cancel(fmt.Errorf("%w for %s", errStalled, w.stallTimeout)) })
	resp, err := transport.RoundTrip(req.WithContext(ctx))
	clock.Stop()
	if err != nil {
		cancel(nil)
		return nil, err
	}
	body := resp.Body
	var timed io.Reader = readerFunc(func(p []byte) (int, error) {
		clock.Reset(w.stallTimeout)
		defer clock.Stop()
		return body.Read(p)
	})
	if ctx.Value(blobRequest{}) == nil || resp.StatusCode >= http.StatusMultipleChoices {
		timed = limit(timed, maxDocumentBytes, errLargeDocument)
	}
	resp.Body = readCloser{timed, func() error {
		defer cancel(nil)
		return body.Close()
	}}
	return resp, nil
}
