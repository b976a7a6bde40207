package images_test

import (
	"bytes"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestPullListRemove(t *testing.T) {
	env, host := sandboxtest.NewFresh(t, ""), startRegistry(t, t.TempDir())
	gzip, zstd := shellSaying(t, "gzip", "gzip"), shellSaying(t, "zstd", "zstd")
	index := it.Index(it.Build("mips", "gzip", it.Tar()), zstd)
	it.Push(t, "http://"+host, "a:1", gzip)
	it.Push(t, "http://"+host, "b:1", index)
	a, b := host+"/a:1", host+"/b@"+index.Digest()

	if out := succeed(t, env, "image", "pull", a, b); !strings.Contains(out.Stderr, "Pulling "+a) || strings.Contains(out.Stderr, "\r") {
		t.Errorf("want plain progress, got %v", out)
	}
	wantImages(t, env, gzip, zstd)
	wantMotd(t, env, a, "gzip", "--pull-policy", "never")
	wantMotd(t, env, b, "zstd", "--pull-policy", "never")
	if out := succeed(t, env, "image", "ls"); !strings.Contains(out.Stdout, a) {
		t.Errorf("the listing lacks %s: %v", a, out)
	}

	fail(t, env, "not found", "image", "pull", host+"/a:2")
	fail(t, env, "bad image reference", "image", "pull", host+"/A")
	fail(t, env, "not found", "image", "rm", host+"/a:2")
	succeed(t, env, "image", "rm", a)
	succeed(t, env, "image", "prune")
	wantImages(t, env, zstd)
	succeed(t, env, "image", "prune", "--all")
	wantImages(t, env)
}

func TestPullPolicies(t *testing.T) {
	env, host := sandboxtest.NewFresh(t, ""), startRegistry(t, t.TempDir())
	ref, second := host+"/app:1", shellSaying(t, "gzip", "second")
	it.Push(t, "http://"+host, "app:1", shellSaying(t, "gzip", "first"))
	fail(t, env, "pull_policy is never", "run", "--language", "sh", "--image", ref, "--pull-policy", "never", "-")
	wantMotd(t, env, ref, "first")
	it.Push(t, "http://"+host, "app:1", second)
	wantMotd(t, env, ref, "first")
	wantMotd(t, env, ref, "second", "--pull-policy", "always")
	wantImages(t, env, second)
}

func TestPrivateRegistryBehindAProxy(t *testing.T) {
	const name = "registry.test"
	storage, image := t.TempDir(), shellSaying(t, "gzip", "private")
	it.Push(t, "http://"+startRegistry(t, storage), "app:1", image)
	cert, key := certify(t, name)
	server, login := passwordVars(t, name)
	listener := startRegistry(t, storage, append(server, "REGISTRY_HTTP_TLS_CERTIFICATE="+cert, "REGISTRY_HTTP_TLS_KEY="+key)...)
	proxy, tunnels := startProxy(t, name+":443", listener)

	env := sandboxtest.NewFresh(t, "")
	env.Vars = []string{"HTTPS_PROXY=" + proxy, "NO_PROXY=", "no_proxy="}
	fail(t, env, "certificate", "image", "pull", name+"/app:1")
	env.Vars = append(env.Vars, "SSL_CERT_FILE="+cert)
	fail(t, env, "401", "image", "pull", name+"/app:1")
	env.Vars = append(env.Vars, login)
	succeed(t, env, "image", "pull", name+"/app:1")
	wantImages(t, env, image)
	if tunnels.Load() == 0 {
		t.Error("the proxy was not used")
	}
}

func TestRegistryMirror(t *testing.T) {
	origin, mirror := it.NewRegistry(t), startRegistry(t, t.TempDir())
	it.Push(t, "http://"+mirror, "cache/app:1", shellSaying(t, "gzip", "mirror"))
	env := sandboxtest.NewFresh(t, fmt.Sprintf("registry_mirrors: {%q: [%q]}", origin.Host, "http://"+mirror+"/cache"))
	wantMotd(t, env, origin.Add("app:1", shellSaying(t, "gzip", "origin")), "mirror")
	wantMotd(t, env, origin.Add("rare:1", shellSaying(t, "gzip", "origin")), "origin")
}

func TestLoad(t *testing.T) {
	env, image := sandboxtest.NewFresh(t, "pull_policy: never"), shellSaying(t, "gzip", "loaded")
	cmd := env.Command("image", "load", "-")
	cmd.Stdin = bytes.NewReader(it.Gzip(it.Tar(image.Layout("piped:1")...)))
	if out := sandboxtest.Capture(t, cmd); out.Code != 0 || !strings.Contains(out.Stdout, "docker.io/library/piped:1") {
		t.Fatal(out)
	}
	wantMotd(t, env, "piped:1", "loaded")

	unnamed := it.WriteDir(t, image.Layout("latest")...)
	fail(t, env, "has no name", "image", "load", unnamed)
	fail(t, env, "not a valid tar", "image", "load", filepath.Join(unnamed, "index.json"))
	succeed(t, env, "image", "load", "--name", "named", unnamed)
	wantMotd(t, env, "named", "loaded")
	wantImages(t, env, image)
}

func TestRunningJobKeepsItsImage(t *testing.T) {
	env, image := sandboxtest.NewFresh(t, "default_timeout: 10m"), shellSaying(t, "gzip", "still here")
	ref := it.NewRegistry(t).Add("app:1", image)
	cmd := env.Command("run", "--image", ref, sandboxtest.WriteFile(t, "wait.sh", "echo started; read line; "+readMotd))
	stdin, err := cmd.StdinPipe()
	check(t, err)
	job := sandboxtest.Start(t, cmd)
	sandboxtest.WaitFor(t, "the job", func() bool { return strings.Contains(job.Log(), "started") || job.Ended() })

	fail(t, env, "in use", "image", "rm", ref)
	succeed(t, env, "image", "prune", "--all")
	check(t, stdin.Close())
	if code := job.Wait(); code != 0 || !strings.HasSuffix(job.Log(), "still here") {
		t.Fatalf("exit code %d", code)
	}
	succeed(t, env, "image", "rm", ref)
	wantImages(t, env)
}

func TestCallerGetsAPrivateImageOnlyIfListed(t *testing.T) {
	storage, image := t.TempDir(), shellSaying(t, "gzip", "private")
	it.Push(t, "http://"+startRegistry(t, storage), "app:1", image)
	server, _ := passwordVars(t, "")
	host := startRegistry(t, storage, server...)
	_, login := passwordVars(t, host)
	ref := host + "/app:1"
	settings := fmt.Sprintf("egress_allow: [127.0.0.1/32]\nexec_image: %q\n", sandboxtest.Image(t, "shell"))
	env := sandboxtest.NewFresh(t, settings)
	env.Vars = []string{login}
	succeed(t, env, "image", "pull", ref)
	request := sandboxtest.Request{Language: "sh", Code: readMotd, Image: ref}

	open := env.Serve()
	if reply := open.Run("", request); reply.Stdout != "" || !strings.Contains(reply.String(), "allowed_images") {
		t.Errorf("an unlisted private image gave %v", reply)
	}
	open.Stop()
	listed := env.With(t, settings+fmt.Sprintf("allowed_images: [%q]", host+"/*"))
	listed.Vars = env.Vars
	if reply := listed.Serve().Run("", request); reply.Stdout != "private" {
		t.Errorf("a listed image gave %v", reply)
	}
}
