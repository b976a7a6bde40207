// Package images_test drives the image commands of the built program.
package images_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"

	"github.com/sandboxd/sandboxd/internal/imagefs"
	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func succeed(t *testing.T, env *sandboxtest.Env, args ...string) sandboxtest.Output {
	t.Helper()
	out := env.Run("", args...)
	if out.Code != 0 {
		t.Fatalf("%q: %v", args, out)
	}
	return out
}

func fail(t *testing.T, env *sandboxtest.Env, cause string, args ...string) {
	t.Helper()
	if out := env.Run("", args...); out.Code == 0 || !strings.Contains(out.Stderr, cause) {
		t.Fatalf("%q: want a failure with %q, got %v", args, cause, out)
	}
}

func list(t *testing.T, env *sandboxtest.Env) (entries []imagefs.Entry) {
	t.Helper()
	check(t, json.Unmarshal([]byte(succeed(t, env, "image", "ls", "--json").Stdout), &entries))
	return entries
}

// wantImages checks that the cache holds exactly these.
func wantImages(t *testing.T, env *sandboxtest.Env, images ...it.Image) {
	t.Helper()
	var got, want []string
	for _, e := range list(t, env) {
		got = append(got, e.ID)
	}
	for _, image := range images {
		want = append(want, image.Digest())
	}
	if fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("the cache holds %v, want %v", got, want)
	}
	if left := unfinished(t, env); len(left) > 0 {
		t.Errorf("unfinished work is left: %v", left)
	}
}

func unfinished(t *testing.T, env *sandboxtest.Env) []string {
	t.Helper()
	left, err := filepath.Glob(filepath.Join(env.DataDir, "images", "staging", "*"))
	check(t, err)
	return left
}

// shellSaying is a runnable image whose /motd holds text.
func shellSaying(t *testing.T, compression, text string) it.Image {
	t.Helper()
	return it.Build(runtime.GOARCH, compression, append(it.Tars(t, sandboxtest.Image(t, "shell")),
		it.Tar(it.File("etc/passwd", "app:x:1000:1000::/tmp:/bin/sh\n"), it.File("motd", "replaced"), it.File("gone", "")),
		it.Tar(it.File("motd", text), it.File(".wh.gone", "")))...)
}

const readMotd = "[ ! -e /gone ] && /bin/cat /motd"

func wantMotd(t *testing.T, env *sandboxtest.Env, ref, want string, flags ...string) {
	t.Helper()
	args := append(append([]string{"run", "--language", "sh", "--image", ref}, flags...), "-")
	if out := env.Run(readMotd, args...); out.Code != 0 || out.Stdout != want {
		t.Fatalf("want %q from %s, got %v", want, ref, out)
	}
}

// startRegistry runs the real registry server on a storage directory, and returns its address.
func startRegistry(t *testing.T, storage string, vars ...string) string {
	t.Helper()
	sandboxtest.Binary(t) // skips outside `make test`, which also installs the server
	config := sandboxtest.WriteFile(t, "registry.yml",
		"version: 0.1\nhttp: {addr: '127.0.0.1:0', secret: unused}\nstorage: {filesystem: {rootdirectory: "+storage+"}}\n")
	cmd := exec.Command("docker-registry", "serve", config)
	cmd.Env = vars
	server, listening := sandboxtest.Start(t, cmd), regexp.MustCompile(`listening on ([0-9.:]+)`)
	sandboxtest.WaitFor(t, "the registry", func() bool { return listening.MatchString(server.Log()) || server.Ended() })
	if server.Ended() {
		t.Fatal("the registry ended")
	}
	return listening.FindStringSubmatch(server.Log())[1]
}

// certify makes a self-signed certificate for a host name.
func certify(t *testing.T, host string) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{DNSNames: []string{host}, NotAfter: time.Now().Add(24 * time.Hour)}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	private, keyErr := x509.MarshalPKCS8PrivateKey(key)
	check(t, errors.Join(err, keyErr))
	write := func(kind string, der []byte) string {
		return sandboxtest.WriteFile(t, "pem", string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	return write("CERTIFICATE", cert), write("PRIVATE KEY", private)
}

// startProxy tunnels requests for one name to a listener of the test, and refuses all others.
func startProxy(t *testing.T, name, listener string) (url string, tunnels *atomic.Int32) {
	tunnels = new(atomic.Int32)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodConnect || r.Host != name {
			w.WriteHeader(http.StatusForbidden)
			return
		}
		tunnels.Add(1)
		server, err := net.Dial("tcp", listener)
		client, _, hijackErr := http.NewResponseController(w).Hijack()
		if err := errors.Join(err, hijackErr); err != nil {
			t.Error(err)
			return
		}
		defer client.Close()
		_, _ = io.WriteString(client, "HTTP/1.1 200 OK\r\n\r\n")
		go func() {
			_, _ = io.Copy(server, client)
			_ = server.Close()
		}()
		_, _ = io.Copy(client, server)
	}))
	t.Cleanup(proxy.Close)
	return proxy.URL, tunnels
}

// passwordVars makes a registry ask for a password, and gives sandboxd's variable for knowing it.
func passwordVars(t *testing.T, host string) (server []string, client string) {
	hash, err := bcrypt.GenerateFromPassword([]byte("secret"), bcrypt.MinCost)
	check(t, err)
	config := fmt.Sprintf(`{"auths":{%q:{"auth":"bWU6c2VjcmV0"}}}`, host) // me:secret
	return []string{"REGISTRY_AUTH=htpasswd", "REGISTRY_AUTH_HTPASSWD_REALM=test",
			"REGISTRY_AUTH_HTPASSWD_PATH=" + sandboxtest.WriteFile(t, "htpasswd", "me:"+string(hash)+"\n")},
		"DOCKER_CONFIG=" + it.WriteDir(t, it.File("config.json", config))
}
