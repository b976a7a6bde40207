package api_test

import (
	"bufio"
	"context"
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func (c *client) dial() net.Conn {
	c.t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(c.URL, "http://"))
	must(c.t, err)
	c.t.Cleanup(func() { conn.Close() })
	must(c.t, conn.SetDeadline(time.Now().Add(sandboxtest.Patience)))
	return conn
}

// sendPart opens a connection and sends a request but for its last bytes, which it returns.
func (c *client) sendPart(req *http.Request, withheld int) (conn net.Conn, rest string) {
	c.t.Helper()
	var text strings.Builder
	must(c.t, req.Write(&text))
	conn, cut := c.dial(), text.Len()-withheld
	_, err := io.WriteString(conn, text.String()[:cut])
	must(c.t, err)
	return conn, text.String()[cut:]
}

func (c *client) uploadRequest(name, content string) *http.Request {
	c.t.Helper()
	body, contentType := form(c.t, part{"file", name, content})
	return c.build(http.MethodPost, "/v1/files", strings.NewReader(body), "Content-Type", contentType)
}

func staged(env *sandboxtest.Env) int {
	files, _ := filepath.Glob(env.DataDir + "/run/*/upload-*")
	return len(files)
}

func TestWhatSurvivesAKillAndARestart(t *testing.T) {
	env := fresh(t, "")
	c := serveEnv(t, env)
	first := c.another(t)
	uids := first.sh("id -u") + c.sh("id -u; echo kept >/tmp/a")
	equal(t, "uids", uids, "20000\n20001\n")

	for _, end := range []func(){func() { c.Kill() }, func() { equal(t, "exit code", c.Stop(), 0) }} {
		content := sandboxtest.Identity(t)
		wantStatus(t, c.upload("a", content), 200)
		conn, _ := c.sendPart(c.uploadRequest("a", strings.Repeat("cut", mib)), mib)
		sandboxtest.WaitFor(t, "the upload to begin", func() bool { return staged(env) == 1 })
		c.wantFile("files/a", content)
		// A stop would wait for this client.
		defer time.AfterFunc(time.Second, func() { conn.Close() }).Stop()
		end()

		c = serveEnv(t, env).as(c.id)
		equal(t, "after the restart", c.sh("id -u; cat /tmp/a files/*"), "20001\nkept\n"+content)
		sandboxtest.WaitFor(t, "the cut upload to go", func() bool { return staged(env) == 0 })
	}
	equal(t, "the next uid", c.another(t).sh("id -u"), "20002\n")
}

func TestAWorkspaceCopiedFromRunbox(t *testing.T) {
	env := fresh(t, "")
	c := serveEnv(t, env)
	home := fmt.Sprintf("%s/workspaces/%x", env.DataDir, sha256.Sum256([]byte("runbox.identity.v1\x00token\x00"+c.id)))
	must(t, errors.Join(os.MkdirAll(home+"/files/sub", 0o700), os.WriteFile(home+"/files/sub/a", []byte("old\n"), 0o600)))
	equal(t, "the command", c.sh("echo new >>files/sub/a; touch files/sub/b out/c; cat files/sub/a"), "old\nnew\n")
}

func TestExpiredWorkspacesAreSweptButNoBusyOne(t *testing.T) {
	env := fresh(t, "retention: 1s\nsweep_interval: 100ms")
	c := serveEnv(t, env)
	wait := c.hold("echo kept >a; " + untilReleased + "; cat a")
	idle := c.another(t)
	idle.sh("touch a /tmp/a")
	sandboxtest.WaitFor(t, "a sweep", func() bool { return strings.Contains(c.Log(), "swept") })
	equal(t, "the idle identity finds", idle.sh("find . /tmp -type f"), "")
	c.release()
	equal(t, "the busy one", result(t, wait()).Stdout, "kept\n")
}

func TestTwoServersShareADataDirectory(t *testing.T) {
	env := fresh(t, "")
	one := serveEnv(t, env)
	two := serveEnv(t, env).as(one.id)
	first := one.hold(untilReleased + "; id -u >>order; echo 1 >>order")
	second := two.background(two.execRequest("id -u >>order; echo 2 >>order"))
	equal(t, "another identity's uid", two.another(t).sh("id -u"), "20001\n")
	two.release()
	wantStatus(t, first(), 200)
	wantStatus(t, second(), 200)
	one.wantFile("order", "20000\n1\n20000\n2\n")

	wantStatus(t, two.delete("/v1/workspace"), 200)
	equal(t, "after the other's deletion", one.sh("ls; echo new >a"), "files\nout\ntmp\n")
	two.wantFile("a", "new\n")
}

func TestDraining(t *testing.T) {
	env := fresh(t, "shutdown_timeout: 10m")
	c := serveEnv(t, env)
	wait := c.hold(untilReleased + "; echo finished")
	conn, rest := c.sendPart(c.uploadRequest("release", strings.Repeat("x", 1000)), 500)
	sandboxtest.WaitFor(t, "the upload to begin", func() bool { return staged(env) == 1 })
	must(t, c.Cmd.Process.Signal(syscall.SIGTERM))
	sandboxtest.WaitFor(t, "the listener to close", func() bool { return c.background(c.build("GET", "/health", nil))().Status == 0 })
	_, err := io.WriteString(conn, rest)
	must(t, err)
	equal(t, "the running command", result(t, wait()).Stdout, "finished\n")
	equal(t, "exit code", c.Wait(), 0)

	c = serve(t, "shutdown_timeout: 100ms")
	wait = c.hold(untilReleased)
	equal(t, "exit code", c.Stop(), 0)
	wantError(t, wait(), "internal", "shutdown_timeout")
}

func TestStalledClientsAreCutOff(t *testing.T) {
	c := serve(t, "client_timeout: 1s")
	c.sh("head -c 100M /dev/zero >big; echo older >files/a")
	download, _ := c.sendPart(c.build("GET", "/v1/path?path=big", nil), 0)
	headers, _ := c.sendPart(c.build("GET", "/health", nil), 2)
	upload, _ := c.sendPart(c.uploadRequest("a", strings.Repeat("x", 5000)), 1000)
	refused, _ := c.sendPart(c.build("POST", "/v1/exec", strings.NewReader("{}"), "Authorization", ""), 1)
	dripping, rest := c.sendPart(c.uploadRequest("a", strings.Repeat("x", 50_000)), 49_000)
	go func() {
		for i := range len(rest) {
			if _, err := io.WriteString(dripping, rest[i:i+1]); err != nil {
				return
			}
			time.Sleep(100 * time.Millisecond)
		}
	}()
	sandboxtest.WaitFor(t, "the download to be given up", func() bool { return strings.Contains(c.Log(), "route=/v1/path") })
	for conn, want := range map[net.Conn]string{headers: "", upload: "client_timeout", refused: "unauthorized", dripping: "", download: "200 OK"} {
		answer, err := io.ReadAll(conn)
		if errors.Is(err, os.ErrDeadlineExceeded) || !strings.Contains(string(answer), want) || len(answer) >= 100*mib {
			t.Errorf("got %d bytes, %.300q (%v); want %q and the end", len(answer), answer, err, want)
		}
	}
	c.wantFile("files/a", "older\n")
	wantStatus(t, c.delete("/v1/workspace"), 200)
}

func TestLongCommandsAndTransfersAreNotCutOff(t *testing.T) {
	c := serve(t, "client_timeout: 3s")
	const pause, steps = 200 * time.Millisecond, 40
	want := c.sh("head -c 40M /dev/urandom >big; sha256sum <big")
	command := c.background(c.execRequest("sleep 7"))
	upload, rest := c.sendPart(c.uploadRequest("a", strings.Repeat("x", steps*4096)), steps*4096)
	download, err := c.Client.Do(c.build("GET", "/v1/path?path=big", nil))
	must(t, err)
	defer download.Body.Close()
	hash := sha256.New()
	for i := range steps {
		time.Sleep(pause)
		_, sendErr := io.WriteString(upload, rest[i*4096:][:4096])
		_, err := io.CopyN(hash, download.Body, mib/4)
		must(t, errors.Join(sendErr, err))
	}
	_, err = io.Copy(hash, download.Body)
	must(t, err)
	equal(t, "the download", fmt.Sprintf("%x  -\n", hash.Sum(nil)), want)
	status, _ := bufio.NewReader(upload).ReadString('\n')
	equal(t, "the upload", status, "HTTP/1.1 200 OK\r\n")
	equal(t, "the command", result(t, command()).ExitCode, 0)
	wantStatus(t, c.delete("/v1/workspace"), 200)
}

func TestReadySaysWhyNot(t *testing.T) {
	host, repository, _ := strings.Cut(sandboxtest.Image(t, "shell"), "/")
	if sandboxtest.PublicImages() {
		t.Skip("it holds up the stand-ins' registry")
	}
	gate := make(chan struct{})
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: host})
	registry := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { <-gate; proxy.ServeHTTP(w, r) }))
	defer registry.Close()
	open := sync.OnceFunc(func() { close(gate) })
	defer open()

	notReady := func(image, why string) *client {
		c := start(t, sandboxtest.NewFresh(t, "exec_image: "+image))
		c.Await("/health")
		sandboxtest.WaitFor(t, why, func() bool {
			got := c.get("/ready")
			wantStatus(t, got, http.StatusServiceUnavailable)
			return strings.Contains(string(got.Body), why)
		})
		return c
	}
	wantError(t, notReady(host+"/no/such-image", "no/such-image").exec("true").Response, "internal", "no/such-image")
	c := notReady(registry.Listener.Addr().String()+"/"+repository, "being pulled")
	wantStatus(t, c.upload("a", "early"), 200)
	early := c.background(c.execRequest("cat files/a"))
	open()
	c.Await("/ready")
	equal(t, "a command sent during the pull", result(t, early()).Stdout, "early")
}

func TestAGeneratedKey(t *testing.T) {
	env := fresh(t, `api_key: ""`)
	keys := map[string]bool{}
	for range 2 {
		addr := sandboxtest.FreeAddr(t)
		c := start(t, env, "--addr", strings.TrimPrefix(addr, "127.0.0.1"))
		c.URL = "http://" + addr
		c.Await("/health")
		wantError(t, c.get("/v1/list"), "unauthorized", "key")
		file := env.DataDir + "/api-key"
		c.Key = strings.TrimSpace(readFile(t, file))
		wantStatus(t, c.get("/v1/list"), 200)
		keys[c.Key] = true
		info, err := os.Stat(file)
		must(t, err)
		if log := c.Log(); info.Mode() != 0o600 || len(c.Key) < 32 || !strings.Contains(log, file) || !strings.Contains(log, "addr="+addr) || strings.Contains(log, c.Key) {
			t.Errorf("the key file has mode %v, and the log is:\n%s", info.Mode(), log)
		}
		c.Stop()
	}
	equal(t, "keys over two starts", len(keys), 1)
}

func TestAnonymous(t *testing.T) {
	c := serve(t, "api_key: \"\"\nallow_anonymous: true")
	wantStatus(t, c.Send(c.execRequest("true", "Authorization", "")), 200)
	wantError(t, c.Send(c.execRequest("true", "Sec-Fetch-Site", "cross-site")), "unauthorized", "cross-origin")
	wantError(t, serve(t, "allow_anonymous: true").get("/v1/list", "Authorization", ""), "unauthorized", "key")
}

// wantWorking runs a command, a transfer each way and a stream.
func (c *client) wantWorking() {
	c.t.Helper()
	c.Await("/ready")
	content := strings.Repeat("0123456789", mib/4)
	wantStatus(c.t, c.upload("a", content), 200)
	c.wantFile("files/a", content)
	texts, _ := c.stream("/v1/exec", request{Command: "head -c 3 files/a"}).rest()
	equal(c.t, "output", texts["stdout"], "012")
}

func TestTLS(t *testing.T) {
	// httptest has a certificate for loopback, and a client that trusts it.
	issuer := httptest.NewTLSServer(nil)
	issuer.Close()
	key, err := x509.MarshalPKCS8PrivateKey(issuer.TLS.Certificates[0].PrivateKey)
	must(t, err)
	certFile := sandboxtest.WriteFile(t, "cert.pem", string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: issuer.Certificate().Raw})))
	keyFile := sandboxtest.WriteFile(t, "key.pem", string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})))

	env := sandboxtest.New(t, "")
	c := start(t, env, "--tls-cert", certFile, "--tls-key", keyFile)
	c.URL = strings.Replace(c.URL, "http:", "https:", 1)
	c.transport().TLSClientConfig = issuer.Client().Transport.(*http.Transport).TLSClientConfig
	c.wantWorking()

	for _, flags := range [][]string{{"--tls-cert", certFile}, {"--tls-cert", certFile, "--tls-key", certFile}} {
		if bad := start(t, env, flags...); bad.Wait() == 0 || !strings.Contains(bad.Log(), "tls_key") {
			t.Errorf("with %v: %s", flags, bad.Log())
		}
	}
}

func TestUnixSocket(t *testing.T) {
	env, path := sandboxtest.New(t, ""), filepath.Join(t.TempDir(), "s")
	// The second round finds the socket that the first left behind.
	for range 2 {
		c := start(t, env, "--addr", "unix:"+path)
		c.transport().DialContext = func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", path)
		}
		c.wantWorking()
		if rival := start(t, env, "--addr", "unix:"+path); rival.Wait() == 0 || !strings.Contains(rival.Log(), "in use") {
			t.Errorf("a second server on the socket: %s", rival.Log())
		}
		c.Kill()
		sandboxtest.WaitFor(t, "the server to be gone", func() bool { return c.background(c.build("GET", "/health", nil))().Status == 0 })
	}
}
