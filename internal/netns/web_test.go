package netns

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/egress"
)

func serveWeb(t *testing.T, m machine, address string, handler http.HandlerFunc) string {
	listener, server := m.listen(t, address), &http.Server{Handler: handler}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return listener.Addr().String()
}

func (s sandbox) client() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: s.dial}}
}

func get(t *testing.T, client *http.Client, url string) string {
	t.Helper()
	resp, err := client.Get(url)
	must(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil || resp.StatusCode != http.StatusOK {
		t.Fatalf("GET %s: %s %q, %v", url, resp.Status, body, err)
	}
	return string(body)
}

func TestMirrorOnLoopbackWithCredentialsAndLinksToItself(t *testing.T) {
	mirror := serveWeb(t, host, "127.0.0.1:0", func(w http.ResponseWriter, r *http.Request) {
		switch _, password, _ := r.BasicAuth(); {
		case password != "hunter2":
			w.WriteHeader(http.StatusUnauthorized)
		case r.URL.Path == "/npm/zod":
			fmt.Fprintf(w, "http://%s/npm/old.tgz", r.Host)
		case r.URL.Path == "/npm/old.tgz":
			http.Redirect(w, r, "http://"+r.Host+"/npm/new.tgz", http.StatusFound)
		default:
			fmt.Fprint(w, song)
		}
	})
	s := newSandbox(t, egress.Options{Only: []string{"a.test"}, Mirrors: map[string]string{"npm": "http://ann:hunter2@" + mirror + "/npm/"}})
	page := s.opts.Policy.MirrorURL("npm") + "zod"
	if got := get(t, s.client(), get(t, s.client(), page)); got != song {
		t.Errorf("the package is %q", got)
	}

	job := newMachine(t)
	link, err := Attach(int(job), Options{Policy: s.opts.Policy, MaxConnections: 1})
	must(t, err)
	defer link.Close()
	resp, err := sandbox{job, link}.client().Get(page)
	must(t, err)
	resp.Body.Close()
	if resp.StatusCode != http.StatusUnauthorized {
		t.Errorf("outside an install: got %s, want 401", resp.Status)
	}
}

func TestMirrorIsGrantedByHostAndPort(t *testing.T) {
	port, _ := host.serve(t, "127.0.0.1:0", canary)
	other, _ := host.serve(t, "127.0.0.1:0", canary)
	s := newSandbox(t, egress.Options{
		Mirrors: map[string]string{"pip": "https://m.test" + port},
		Lookup:  zone{"m.test": "127.0.0.1", "alias.test": "127.0.0.1"}.lookup,
	})
	s.wantReach(t, "m.test"+port)
	host.wantReach(t, "127.0.0.1"+other)
	s.wantRefusal(t, "m.test"+other, "egress_allow")
	s.wantRefusal(t, "alias.test"+port, "egress_allow")
}

// useProxy sets HTTPS_PROXY to a mock that connects to nothing. It tells what it was
// asked for, in the same packet as its reply's header, and echoes on port 7.
func useProxy(t *testing.T, password string) {
	port, _ := host.serve(t, "127.0.0.1:0", func(conn *net.TCPConn) {
		req, err := http.ReadRequest(bufio.NewReader(conn))
		switch {
		case err != nil:
		case req.Header.Get("Proxy-Authorization") != "Basic YW5uOmh1bnRlcjI=":
			fmt.Fprint(conn, "HTTP/1.1 407 No\r\n\r\n", req.Header)
		case strings.HasSuffix(req.RequestURI, ":7"):
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n")
			echoAtEnd(conn)
		default:
			fmt.Fprint(conn, "HTTP/1.1 200 OK\r\n\r\n", req.Method, " ", req.RequestURI)
		}
	})
	t.Setenv("HTTPS_PROXY", "ann:"+password+"@127.0.0.1"+port)
}

func TestProxy(t *testing.T) {
	port, _ := newInternet(t).serve(t, ":0", canary)
	useProxy(t, "hunter2")
	t.Setenv("NO_PROXY", "direct.test")
	s := newSandbox(t, egress.Options{
		Allow:   []string{"*.corp.test"},
		Mirrors: map[string]string{"gem": "https://gems.test", "go": "http://u:p@go.test:81/x"},
		Lookup:  zone{"a.test": publicIP, "direct.test": publicIP, "loop.test": "127.0.0.1"}.lookup,
	})
	for address, want := range map[string]string{
		"a.test:443":         "CONNECT " + publicIP + ":443",
		publicIP + ":22":     "CONNECT " + publicIP + ":22",
		"pypi.org:443":       "CONNECT pypi.org:443",
		"git.corp.test:22":   "CONNECT git.corp.test:22",
		"gems.test:443":      "CONNECT gems.test:443",
		"direct.test" + port: song,
	} {
		if got, err := s.read(address); got != want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", address, got, err, want)
		}
	}
	s.wantHalfClose(t, "a.test:7")
	s.wantRefusal(t, "loop.test:443", "egress_allow")
	s.wantRefusal(t, hostIP+":443", "egress_allow")
	s.wantRefusal(t, "intranet.test:443", "to leave that to the proxy")
	s.wantRefusal(t, "gems.test:22", "egress_allow")
	if got := get(t, s.client(), s.opts.Policy.MirrorURL("go")+"/list"); got != "GET http://go.test:81/x/list" {
		t.Errorf("fronted mirror: the proxy got %q", got)
	}

	conn, err := s.dial(t.Context(), "tcp", "deb.debian.org:80")
	must(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "GET http://intranet.test/dists HTTP/1.0\r\nHost: intranet.test\r\n\r\n")
	if got, _ := io.ReadAll(conn); !strings.HasSuffix(string(got), "GET http://deb.debian.org/dists") {
		t.Errorf("plain HTTP that names another host: got %q", got)
	}

	newSandbox(t, egress.Options{Only: []string{"a.test"}}).wantRefusal(t, "pypi.org:443", "egress_only")
}

func TestProxyThatRefusesIsNamed(t *testing.T) {
	useProxy(t, "wrong")
	s := newSandbox(t, egress.Options{})
	if got := s.wantRefusal(t, "pypi.org:443", "407"); strings.Contains(got, "wrong") {
		t.Errorf("%q holds the password", got)
	}
	resp, err := s.client().Get("http://deb.debian.org/")
	must(t, err)
	defer resp.Body.Close()
	if page, _ := io.ReadAll(resp.Body); len(page) != 0 || !strings.Contains(fmt.Sprint(s.Refusals()), "407") {
		t.Errorf("got %s %q, want a refusal and no page that quotes the request", resp.Status, page)
	}
}

func TestSOCKSProxy(t *testing.T) {
	port, _ := host.serve(t, "127.0.0.1:0", func(conn *net.TCPConn) {
		const wantRequest = "\x05\x01\x00\x01\x0b\x00\x00\x02\x00\x07"
		request := make([]byte, len(wantRequest))
		_, _ = io.ReadFull(conn, request[:3])
		fmt.Fprint(conn, "\x05\x00")
		if _, err := io.ReadFull(conn, request); err == nil && string(request) == wantRequest {
			fmt.Fprint(conn, "\x05\x00\x00\x01\x00\x00\x00\x00\x00\x00")
			echoAtEnd(conn)
		}
	})
	t.Setenv("HTTPS_PROXY", "socks5://127.0.0.1"+port)
	newSandbox(t, egress.Options{Lookup: zone{"a.test": publicIP}.lookup}).wantHalfClose(t, "a.test:7")
}
