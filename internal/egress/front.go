package egress

import (
	"compress/gzip"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"time"
)

// A Front answers those of one sandbox's connections that cannot be relayed as
// they are: to a fronted mirror, and plain HTTP through the operator's proxy.
type Front struct {
	policy    *Policy
	install   bool
	report    func(error)
	transport *http.Transport
}

// NewFront makes a sandbox's Front. Mirrors' credentials are used only for an
// install. Refusals go to report.
func (p *Policy) NewFront(install bool, report func(error)) *Front {
	// No address check: a Front asks only for hosts that the policy grants by name.
	return &Front{p, install, report, &http.Transport{
		Proxy:               func(r *http.Request) (*url.URL, error) { return p.proxies.forURL(r.URL) },
		DialContext:         (&net.Dialer{Timeout: dialTimeout}).DialContext,
		TLSHandshakeTimeout: dialTimeout,
		IdleConnTimeout:     time.Minute,
		MaxIdleConnsPerHost: 16,
		DisableCompression:  true,
	}}
}

// Close drops the connections that are kept for reuse.
func (f *Front) Close() { f.transport.CloseIdleConnections() }

// Handler returns what serves a connection to t, or nil if it is for Policy.Connect.
func (f *Front) Handler(t Target, port uint16) http.Handler {
	if port != httpPort {
		return nil
	}
	if m := f.policy.frontedMirror(t.host.name); m != nil {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { f.serveMirror(m, w, r) })
	}
	if f.policy.proxyResolves(t.host, port) {
		// Most proxies refuse CONNECT to port 80, which apt uses.
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { f.serveThroughProxy(t.host, w, r) })
	}
	return nil
}

func (f *Front) serveThroughProxy(h host, w http.ResponseWriter, r *http.Request) {
	if r.Method == http.MethodConnect || r.Method == http.MethodTrace {
		f.refuse(w, http.StatusMethodNotAllowed, h.name, r.Method+" is not passed to the proxy")
		return
	}
	f.forward(w, r, h.name, url.URL{Scheme: "http", Host: h.name}, func(resp *http.Response) error {
		if resp.StatusCode == http.StatusProxyAuthRequired {
			f.report(&RefusedError{h.name, "the proxy in HTTPS_PROXY answered " + statusLine(resp.StatusCode)})
		}
		if f.policy.proxies.choose(h, httpPort).User != nil {
			dropErrorPage(resp)
		}
		return nil
	})
}

func (f *Front) serveMirror(m *mirror, w http.ResponseWriter, r *http.Request) {
	shown := "the " + m.kind + " mirror"
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		http.Error(w, shown+" takes only GET and HEAD", http.StatusMethodNotAllowed)
		return
	}
	r = r.Clone(r.Context())
	r.Body, r.ContentLength, r.TransferEncoding = http.NoBody, 0, nil
	authorised := m.user != nil && f.install && m.covers(r.URL.Path)
	if authorised {
		// Other headers could turn the request into something else, as X-HTTP-Method-Override does.
		r.Header = pick(r.Header, "Accept", "Accept-Encoding", "Cache-Control", "If-Modified-Since",
			"If-None-Match", "If-Range", "Range", "User-Agent")
		r.Header.Set("Authorization", basicAuth(m.user))
	}
	if m.linksToItself() {
		askForWholePage(r.Header)
	}
	f.forward(w, r, shown, m.url, func(resp *http.Response) error {
		if resp.StatusCode == http.StatusUnauthorized {
			f.report(&RefusedError{shown, "it answered 401; the credentials in mirrors." + m.kind +
				" are missing or wrong, or this is not an install beneath that URL"})
		}
		if authorised {
			// A session cookie is as good as the password.
			resp.Header = pick(resp.Header, "Accept-Ranges", "Cache-Control", "Content-Encoding", "Content-Length",
				"Content-Range", "Content-Type", "Date", "Etag", "Last-Modified", "Location", "Retry-After", "Vary")
			dropErrorPage(resp)
		}
		return m.rewriteResponse(resp)
	})
}

// forward sends r to origin, whatever host r itself names.
func (f *Front) forward(w http.ResponseWriter, r *http.Request, shown string, origin url.URL, edit func(*http.Response) error) {
	proxy := httputil.ReverseProxy{
		Transport: f.transport,
		Rewrite: func(pr *httputil.ProxyRequest) {
			in := pr.In.URL
			pr.Out.URL = &url.URL{Scheme: origin.Scheme, Host: origin.Host, Path: in.Path, RawPath: in.RawPath, RawQuery: in.RawQuery}
			pr.Out.Host = ""
			pr.Out.Header.Del("Connection")
			pr.Out.Header.Del("Upgrade")
		},
		ModifyResponse: edit,
		ErrorLog:       log.New(io.Discard, "", 0),
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if r.Context().Err() == nil {
				f.refuse(w, http.StatusBadGateway, shown, err.Error())
			}
		},
	}
	proxy.ServeHTTP(w, r)
}

func (f *Front) refuse(w http.ResponseWriter, status int, shown, reason string) {
	err := &RefusedError{shown, reason}
	f.report(err)
	http.Error(w, err.Error(), status)
}

func pick(header http.Header, keys ...string) http.Header {
	picked := http.Header{}
	for _, key := range keys {
		if values, ok := header[key]; ok {
			picked[key] = values
		}
	}
	return picked
}

// askForWholePage makes sure that the reply is one we can rewrite.
func askForWholePage(header http.Header) {
	header.Del("Range")
	if strings.Contains(header.Get("Accept-Encoding"), "gzip") {
		header.Set("Accept-Encoding", "gzip")
	} else {
		header.Set("Accept-Encoding", "identity")
	}
}

// dropErrorPage empties the body of a redirect or an error: such pages may
// quote the request, credentials included.
func dropErrorPage(resp *http.Response) {
	if resp.StatusCode >= http.StatusMultipleChoices {
		_ = resp.Body.Close()
		setBody(resp, http.NoBody)
	}
}

func setBody(resp *http.Response, body io.ReadCloser) {
	resp.Body, resp.ContentLength = body, -1
	resp.Header.Del("Content-Length")
	resp.Header.Del("Content-Encoding")
}

func (m *mirror) rewriteResponse(resp *http.Response) error {
	if location, err := resp.Location(); err == nil && m.isSelf(location) {
		location.Scheme, location.User, location.Host = "http", nil, m.frontName()
		resp.Header.Set("Location", location.String())
	}
	if resp.StatusCode != http.StatusOK || !m.isPage(resp.Request.URL.Path, resp.Header.Get("Content-Type")) {
		return nil
	}
	var page io.Reader = resp.Body
	if resp.Header.Get("Content-Encoding") == "gzip" && resp.Request.Method != http.MethodHead {
		var err error
		if page, err = gzip.NewReader(page); err != nil {
			return err
		}
	}
	setBody(resp, struct {
		io.Reader
		io.Closer
	}{&linkRewriter{mirror: m, page: page}, resp.Body})
	return nil
}
