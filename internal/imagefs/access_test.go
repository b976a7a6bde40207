package imagefs

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
)

const user, password = "operator", "secret"

func logIn(t *testing.T, host string) {
	config := fmt.Sprintf(`{"auths":{%q:{"username":%q,"password":%q}}}`, host, user, password)
	t.Setenv("DOCKER_CONFIG", it.WriteDir(t, it.File("config.json", config)))
}

func loggedIn(r *http.Request) bool {
	u, p, _ := r.BasicAuth()
	return u == user && p == password
}

func demandPassword(reg *it.Registry) {
	reg.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if !loggedIn(r) {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		}
		return !loggedIn(r)
	})
}

func wantNoCredentials(t *testing.T, requests []*http.Request) {
	t.Helper()
	if len(requests) == 0 {
		t.Error("no requests")
	}
	for _, r := range requests {
		if got := r.Header.Get("Authorization"); got != "" {
			t.Errorf("%s got Authorization %q", r.URL, got)
		}
	}
}

var errRefused = errors.New("refused by the test's policy")

// dialOnly reaches the given servers of the test, and nothing else.
func dialOnly(hosts ...string) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		if !slices.Contains(hosts, addr) {
			return nil, errRefused
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}
}

func TestCallerCannotUseTheOperatorsImage(t *testing.T) {
	s, reg, image := newStore(t), it.NewRegistry(t), saying("private")
	ref := reg.Add("app:1", image)
	demandPassword(reg)
	wantError(t, fetchError(s, ref, Pull{}), "config.json")
	logIn(t, reg.Host)
	wantFetch(t, s, ref, Pull{}, "private")

	before := len(reg.Requests(""))
	for _, ref := range []string{ref, reg.Host + "/app@" + image.Digest()} {
		for _, policy := range []string{PullIfNotPresent, PullAlways, PullNever} {
			wantError(t, fetchError(s, ref, Pull{Policy: policy, Anonymous: true}), "allowed_images")
		}
	}
	wantNoCredentials(t, reg.Requests("")[before:])

	// The caller's own registry has the same manifest, but not the layer.
	own := it.NewRegistry(t)
	copied := own.Add("copy:1", image)
	own.Set("/v2/copy/blobs/"+it.Digest(image.Layers[0]), nil)
	wantIs(t, fetchError(s, copied, Pull{Anonymous: true}), ErrNotFound)

	wantFetch(t, s, own.Add("copy:1", image), Pull{Anonymous: true}, "private")
	if trees := names(t, s.path(treesDir)); len(trees) != 1 {
		t.Errorf("one image is stored as %v", trees)
	}
}

func TestCallerCannotReplaceTheOperatorsImage(t *testing.T) {
	s, reg := newStore(t), it.NewRegistry(t)
	ref := reg.Add("app:1", saying("chosen"))
	wantFetch(t, s, ref, Pull{}, "chosen")
	reg.Add("app:1", saying("newer"))
	wantFetch(t, s, ref, Pull{Anonymous: true}, "newer")
	wantFetch(t, s, ref, Pull{}, "chosen")
	wantFetch(t, s, ref, Pull{Anonymous: true, Policy: PullNever}, "newer")
}

// likeDockerHub is a registry with a token server and a blob store beside it.
func likeDockerHub(t *testing.T, image it.Image) (reg, tokens, blobs *it.Registry, tokenHost string) {
	reg, tokens, blobs = it.NewRegistry(t), it.NewRegistry(t), it.NewRegistry(t)
	reg.Add("app:1", image)
	blobs.Add("app:1", image)
	tokens.Set("/token", []byte(`{"token":"pass"}`))
	// The library refuses a token server at a private address, though not by name.
	tokenHost = strings.Replace(tokens.Host, "127.0.0.1", "localhost", 1)
	reg.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
		switch {
		case r.Header.Get("Authorization") != "Bearer pass":
			w.Header().Set("WWW-Authenticate", `Bearer realm="http://`+tokenHost+`/token",service="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		case strings.Contains(r.URL.Path, "/blobs/"):
			http.Redirect(w, r, "http://"+blobs.Host+r.URL.Path+"?signature=hush", http.StatusTemporaryRedirect)
		default:
			return false
		}
		return true
	})
	return reg, tokens, blobs, tokenHost
}

func TestCredentialsGoToTheTokenServerOnly(t *testing.T) {
	reg, tokens, blobs, _ := likeDockerHub(t, saying("x"))
	logIn(t, reg.Host)
	wantFetch(t, newStore(t), reg.Host+"/app:1", Pull{}, "x")
	if asked := tokens.Requests("/token")[0]; !loggedIn(asked) || asked.URL.Query().Get("scope") != "repository:app:pull" {
		t.Errorf("the token request was %s with %v", asked.URL, asked.Header)
	}
	wantNoCredentials(t, blobs.Requests(""))
}

func TestDialMakesEveryConnection(t *testing.T) {
	s := newStore(t)
	reg, tokens, blobs, tokenHost := likeDockerHub(t, saying("x"))
	logIn(t, reg.Host)
	hosts := []string{reg.Host, tokenHost, blobs.Host}
	for i, refused := range []*it.Registry{reg, tokens, blobs} {
		err := fetchError(s, reg.Host+"/app:1", Pull{Anonymous: true, Dial: dialOnly(hosts[:i]...)})
		wantIs(t, err, errRefused)
		if n := len(refused.Requests("")); n > 0 || strings.Contains(err.Error(), "hush") {
			t.Errorf("%s got %d requests; the error is %v", hosts[i], n, err)
		}
	}
	wantFetch(t, s, reg.Host+"/app:1", Pull{Anonymous: true, Dial: dialOnly(hosts...)}, "x")
	wantNoCredentials(t, tokens.Requests(""))
}

func TestPlainHTTPOnlyOnLoopback(t *testing.T) {
	reg := it.NewRegistry(t)
	reg.Add("app:1", saying("x"))
	// Whatever the name, the connection goes to the test's own server.
	pull := Pull{Dial: func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, reg.Host)
	}}
	for _, host := range []string{"10.1.2.3:5000", "registry.local", "localhost.example.com"} {
		if err := fetchError(newStore(t), host+"/app:1", pull); err == nil || len(reg.Requests("")) > 0 {
			t.Errorf("%s was asked without TLS: %v", host, err)
		}
	}
	for _, host := range []string{"localhost", "localhost:5000", "127.0.0.2:5000", "[::1]:5000"} {
		wantFetch(t, newStore(t), host+"/app:1", pull, "x")
	}
}

func TestMirrors(t *testing.T) {
	origin, empty, mirror := it.NewRegistry(t), it.NewRegistry(t), it.NewRegistry(t)
	s := newStore(t, func(o *Options) {
		o.Mirrors = map[string][]string{origin.Host: {empty.Host, "http://" + mirror.Host + "/cache/"}, "index.docker.io": {mirror.Host + "/v2/hub"}}
	})
	mirror.Add("cache/app:1", saying("mirror"))
	wantFetch(t, s, origin.Add("app:1", saying("origin")), Pull{}, "mirror")
	if n := len(origin.Requests("")); n > 0 {
		t.Errorf("the origin got %d requests", n)
	}
	wantFetch(t, s, origin.Add("rare:1", saying("origin")), Pull{}, "origin")
	wantError(t, fetchError(s, origin.Host+"/none:1", Pull{}), "mirror "+mirror.Host)

	broken := saying("whole")
	mirror.Add("cache/broken:1", broken)
	mirror.Set("/v2/cache/broken/blobs/"+it.Digest(broken.Layers[0]), []byte("rot"))
	wantFetch(t, s, origin.Add("broken:1", broken), Pull{}, "whole")

	// A caller gets to the mirror only as a mirror, and only below its prefix.
	mirror.Add("hub/library/python:3", saying("hub"))
	logIn(t, mirror.Host)
	caller := Pull{Anonymous: true, Dial: dialOnly()}
	wantFetch(t, s, "python:3", caller, "hub")
	wantIs(t, fetchError(s, mirror.Host+"/cache/app:1", caller), errRefused)
	wantIs(t, fetchError(s, "docker.io/x/../../cache/app:1", caller), ErrBadReference)
	wantNoCredentials(t, mirror.Requests(""))
}

func TestBadMirrors(t *testing.T) {
	for _, address := range []string{"", "ftp://host", "https://me:hush@host", "https://", "a b"} {
		_, err := parseMirrors(map[string][]string{dockerHub: {address}})
		if wantError(t, err, "registry_mirrors"); strings.Contains(err.Error(), "hush") {
			t.Errorf("the password is in %v", err)
		}
	}
}
