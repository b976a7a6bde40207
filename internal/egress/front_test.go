package egress

import (
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"testing/iotest"
)

func TestMirrorURL(t *testing.T) {
	const front = "http://pip.mirror.sandboxd.internal"
	for configured, want := range map[string]string{
		"":                             "",
		"https://m.test/simple/":       "https://m.test/simple/",
		" HTTP://10.1.1.1:81/x\r\n":    "http://10.1.1.1:81/x",
		"https://u:p@m.test/a%20b/":    front + "/a%20b/",
		"https://token@m.test":         front,
		"http://127.0.0.1:3141/simple": front + "/simple",
		"http://LocalHost:3141/":       front + "/",
		"http://0.0.0.0:3141/":         front + "/",
		"http://[fd12::1]/x":           front + "/x",
	} {
		if got := newPolicy(t, Options{Mirrors: map[string]string{"pip": configured}}).MirrorURL("pip"); got != want {
			t.Errorf("MirrorURL for %q = %q, want %q", configured, got, want)
		}
	}
}

// askFront sends one request to the front of a mirror at path, which serve stands in for.
func askFront(t *testing.T, kind, path string, install bool, serve http.HandlerFunc, req *http.Request) (*httptest.ResponseRecorder, []error) {
	t.Helper()
	upstream := httptest.NewServer(serve)
	defer upstream.Close()
	p := newPolicy(t, Options{Mirrors: map[string]string{kind: "http://ann:hunter%2F2@" + upstream.Listener.Addr().String() + path}})
	var reported []error
	front := p.NewFront(install, func(err error) { reported = append(reported, err) })
	defer front.Close()
	target, err := p.Resolve(t.Context(), kind+frontDomain)
	if err != nil {
		t.Fatal(err)
	}
	reply := httptest.NewRecorder()
	front.Handler(target, httpPort).ServeHTTP(reply, req)
	return reply, reported
}

func TestCredentialsGoOnlyToAnInstallsReadsOfTheMirror(t *testing.T) {
	serve := func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); user != "ann" || password != "hunter/2" {
			w.WriteHeader(http.StatusUnauthorized)
		}
	}
	for _, c := range []struct {
		kind, path, method, target string
		install                    bool
		want                       int
	}{
		{"npm", "/repo/", "GET", "/repo/zod", true, 200},
		{"npm", "/repo", "HEAD", "/repo/@a%2fb", true, 200},
		{"npm", "", "GET", "/zod", true, 200},
		{"npm", "/repo/", "GET", "http://127.0.0.1:1/repo/zod", true, 200}, // still goes to the mirror
		{"pip", "/repo/simple/", "GET", "/repo/packages/a-1%2Bb.whl", true, 200},
		{"pip", "/repo/simple/", "GET", "/other/simple/a/", true, 401},
		{"npm", "/repo/", "GET", "/repo/zod", false, 401},
		{"npm", "/repo/", "PUT", "/repo/zod", true, 405},
		{"npm", "/repo/", "TRACE", "/repo/zod", true, 405},
		{"npm", "/repo", "GET", "/repository", true, 401},
		{"npm", "/repo/", "GET", "/repo/../admin", true, 401},
		{"npm", "/repo/", "GET", "/repo/%2e%2e%2fadmin", true, 401},
		{"npm", "/repo/", "GET", "/repo/%252e%252e/admin", true, 401},
		{"npm", "/repo/", "GET", "/repo/x%5c..%5c..%5cadmin", true, 401},
		{"npm", "/repo/", "GET", "/repo/.;/admin", true, 401},
	} {
		reply, reported := askFront(t, c.kind, c.path, c.install, serve, httptest.NewRequest(c.method, c.target, nil))
		if reply.Code != c.want {
			t.Errorf("%+v: got %d", c, reply.Code)
		}
		if got := fmt.Sprint(reported); strings.Contains(got, "mirrors."+c.kind) != (c.want == 401) || strings.Contains(got, "hunter") {
			t.Errorf("%+v: reported %s", c, got)
		}
	}
}

func TestCredentialsDoNotComeBack(t *testing.T) {
	for _, status := range []int{200, 302, 404, 500} {
		req := httptest.NewRequest("GET", "/@a%2fb?x=1", nil)
		req.Header.Set("X-HTTP-Method-Override", "DELETE")
		reply, _ := askFront(t, "npm", "/", true, func(w http.ResponseWriter, r *http.Request) {
			if r.RequestURI != "/@a%2fb?x=1" || r.Header.Get("X-HTTP-Method-Override") != "" {
				t.Errorf("the mirror got %s %v", r.RequestURI, r.Header)
			}
			self := "http://ann:hunter%2F2@" + r.Host + "/next"
			w.Header().Set("Set-Cookie", "session=hunter")
			w.Header().Set("Location", self)
			w.WriteHeader(status)
			fmt.Fprint(w, self)
			if status != 200 {
				fmt.Fprint(w, " the password was hunter/2")
			}
		}, req)
		if all := fmt.Sprint(reply.Header(), reply.Body); reply.Code != status || strings.Contains(all, "hunter") {
			t.Errorf("%d: got %d %s", status, reply.Code, all)
		}
		if got := reply.Header().Get("Location"); got != "http://npm"+frontDomain+"/next" {
			t.Errorf("%d: Location = %q", status, got)
		}
	}
}

func TestPagesAreRewrittenAndPackagesAreNot(t *testing.T) {
	for _, c := range []struct {
		kind, path, contentType string
		rewritten               bool
	}{
		{"npm", "/zod", "application/octet-stream", true},
		{"npm", "/zod/-/zod-1.tgz", "application/json", false},
		{"pip", "/simple/a/", "text/html", true},
		{"pip", "/simple/a/", "application/vnd.pypi.simple.v1+json", true},
		{"pip", "/a.whl.metadata", "text/html", false},
		{"go", "/a/@v/v1.0.0.mod", "text/plain", false},
	} {
		for _, encoding := range []string{"", "br, gzip"} {
			req := httptest.NewRequest("GET", c.path, nil)
			req.Header.Set("Accept-Encoding", encoding)
			var want string
			reply, _ := askFront(t, c.kind, "/", true, func(w http.ResponseWriter, r *http.Request) {
				want = `"http://` + r.Host + `/f"`
				w.Header().Set("Content-Type", c.contentType)
				var body io.Writer = w
				if c.rewritten && r.Header.Get("Accept-Encoding") == "gzip" {
					w.Header().Set("Content-Encoding", "gzip")
					zipped := gzip.NewWriter(w)
					defer zipped.Close()
					body = zipped
				}
				fmt.Fprint(body, want)
			}, req)
			if c.rewritten {
				want = `"http://` + c.kind + frontDomain + `/f"`
			}
			if got := reply.Body.String(); got != want || reply.Header().Get("Content-Encoding") != "" {
				t.Errorf("%+v, %q: got %q, want %q", c, encoding, got, want)
			}
		}
	}
}

func TestRewriteLinks(t *testing.T) {
	const front = "http://npm" + frontDomain
	for _, c := range []struct{ mirror, page, want string }{
		{"http://127.0.0.1:81", `"http://127.0.0.1:81/a" 'http://localhost:81'`, `"` + front + `/a" '` + front + `'`},
		{"http://127.0.0.1:81", `http:\/\/127.0.0.1:81\/a`, front + `\/a`},
		{"http://127.0.0.1:81", "http://127.0.0.1:810/ http://127.0.0.1/ httphttp:/ htt", ""},
		{"https://u:p@m.test", "https://M.test:443/a http://m.test/b https://u:p@m.test", front + "/a " + front + "/b " + front},
		{"https://u:p@m.test", "https://m.test.evil.test/ https://m.test@evil.test/ https://m.test:8443/", ""},
	} {
		m, err := parseMirror("npm", c.mirror)
		if err != nil {
			t.Fatal(err)
		}
		if c.want == "" {
			c.want = c.page
		}
		// Long enough for links to straddle every kind of boundary.
		page, want := strings.Repeat(c.page+"\n", 400)+c.page, strings.Repeat(c.want+"\n", 400)+c.want
		for _, source := range []io.Reader{strings.NewReader(page), iotest.OneByteReader(strings.NewReader(page))} {
			if got, err := io.ReadAll(&linkRewriter{mirror: m, page: source}); err != nil || string(got) != want {
				t.Errorf("%q became %.120q (%v), want %q", c.page, got, err, c.want)
			}
		}
	}
}
