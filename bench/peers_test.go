//go:build bench

package bench

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// No peer runs as root: each is started straight from the harness, as sandboxd's user, on the same image.
// On cgroup v1, podman and crun would need root to set limits, so there they go without, which spares
// them work and is said in the table. bwrap has no limits anywhere.

// The limits are sandboxd's defaults.
const (
	memoryLimit = 512 << 20
	pidsLimit   = 256
	imagePath   = "PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
)

// peer runs a command in an image. Its /workspace is a directory of the host.
type peer struct {
	name    string
	command func(argv []string) *exec.Cmd
}

// launcher prepares a peer for an image and a workspace.
type launcher func(t *testing.T, image, workspace string) peer

func (p peer) running(argv ...string) side {
	return side{name: p.name, run: func(int) (string, error) { return output(p.command(argv)) }}
}

// shellLine has a peer run a line on the shell's image.
func shellLine(t *testing.T, launch launcher, line string) side {
	return launch(t, "shell", t.TempDir()).running("/bin/sh", "-c", line)
}

// program has a peer run a source file, as the last argument of a command.
func program(t *testing.T, launch launcher, image, file, code string, argv ...string) side {
	return launch(t, image, filepath.Dir(sandboxtest.WriteFile(t, file, code))).running(append(argv, file)...)
}

func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%s: %w: %.2000s", cmd, err, &stderr)
	}
	return stdout.String(), nil
}

// tool is looked up once, so that no sample pays for the search.
func tool(t *testing.T, name string) string {
	path, err := exec.LookPath(name)
	must(t, err)
	return path
}

func peerVersions() string {
	var versions []string
	for _, name := range []string{"bwrap", "crun", "runc", "podman"} {
		text, _ := output(exec.Command(name, "--version")) // a missing peer has failed its rows
		first, _, _ := strings.Cut(text, "\n")
		versions = append(versions, strings.Replace(first, " version", "", 1))
	}
	return strings.Join(versions, ", ")
}

// bare runs the image's own interpreter on the host. Its tree is writable, so Python keeps its bytecode.
func bare(t *testing.T, image, workspace string) peer {
	root := rootOf(t, image)
	return peer{"no sandbox", func(argv []string) *exec.Cmd {
		cmd := exec.Command(filepath.Join(root, "usr/local/bin", argv[0]), argv[1:]...)
		cmd.Dir, cmd.Env = workspace, []string{"HOME=" + workspace, "LANG=C.UTF-8"}
		return cmd
	}}
}

func bwrap(t *testing.T, image, workspace string) peer {
	path := tool(t, "bwrap")
	flags := []string{"--unshare-all", "--ro-bind", rootOf(t, image), "/", "--proc", "/proc", "--dev", "/dev",
		"--tmpfs", "/tmp", "--bind", workspace, "/workspace", "--chdir", "/workspace"}
	return peer{"`bwrap`", func(argv []string) *exec.Cmd {
		cmd := exec.Command(path, slices.Concat(flags, argv)...)
		cmd.Env = []string{imagePath}
		return cmd
	}}
}

func runc(t *testing.T, image, workspace string) peer {
	return ociRuntime(t, "runc", true, image, workspace)
}

func crun(t *testing.T, image, workspace string) peer {
	return ociRuntime(t, "crun", cgroups.IsCgroup2UnifiedMode(), image, workspace)
}

// compareWithCrun leaves the row unmeasured on a host that crun refuses.
func compareWithCrun(t *testing.T, r row, line string) {
	t.Helper()
	r.peer = shellLine(t, crun, line)
	if _, err := r.peer.run(0); err != nil && strings.Contains(err.Error(), "hybrid mode not supported") {
		addLine(r.section, r.work, "", "", "", "`crun run`", "", "", "", r.target.text, "not measured: crun refuses this host's hybrid cgroups")
		return
	}
	compare(t, r)
}

// ociRuntime names no cgroup, so the runtime makes one below ours, or on v2 asks systemd as sandboxd does.
func ociRuntime(t *testing.T, name string, limited bool, image, workspace string) peer {
	path, flags := tool(t, name), []string{"--root", stateDir(t)}
	spec := ociSpec(rootOf(t, image), workspace)
	switch {
	case !limited:
		flags, spec.Linux.Resources = append(flags, "--cgroup-manager", "disabled"), nil
	case cgroups.IsCgroup2UnifiedMode():
		flags = append(flags, "--systemd-cgroup")
	}
	var mu sync.Mutex
	bundles := map[string]string{} // a command's bundle is written by its first, untimed, run
	return peer{label(name+" run", limited), func(argv []string) *exec.Cmd {
		mu.Lock()
		defer mu.Unlock()
		key := strings.Join(argv, "\x00")
		var err error
		if bundles[key] == "" {
			spec.Process.Args, bundles[key] = argv, t.TempDir()
			err = writeJSON(filepath.Join(bundles[key], "config.json"), spec)
		}
		cmd := exec.Command(path, slices.Concat(flags, []string{"run", "--bundle", bundles[key], rand.Text()})...)
		cmd.Err = err
		return cmd
	}}
}

func writeJSON(path string, spec specs.Spec) error {
	text, err := json.Marshal(spec)
	return errors.Join(err, os.WriteFile(path, text, 0o644))
}

func label(command string, limited bool) string {
	if limited {
		return "`" + command + "`"
	}
	return "`" + command + "`, no limits"
}

func ociSpec(root, workspace string) specs.Spec {
	spec := specs.Spec{
		Version: "1.0.2",
		Root:    &specs.Root{Path: root, Readonly: true},
		Process: &specs.Process{Cwd: "/workspace", Env: []string{imagePath}, NoNewPrivileges: true, Capabilities: &specs.LinuxCapabilities{}},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc"},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs"},
			{Destination: "/tmp", Type: "tmpfs", Source: "tmpfs"},
			{Destination: "/workspace", Type: "bind", Source: workspace, Options: []string{"bind"}},
		},
		Linux: &specs.Linux{
			UIDMappings: []specs.LinuxIDMapping{{HostID: uint32(os.Geteuid()), Size: 1}},
			GIDMappings: []specs.LinuxIDMapping{{HostID: uint32(os.Getegid()), Size: 1}},
			Resources: &specs.LinuxResources{
				Memory: &specs.LinuxMemory{Limit: new(int64(memoryLimit)), Swap: new(int64(memoryLimit))},
				CPU:    &specs.LinuxCPU{Quota: new(int64(100000)), Period: new(uint64(100000))},
				Pids:   &specs.LinuxPids{Limit: new(int64(pidsLimit))},
			},
		},
	}
	for _, kind := range []specs.LinuxNamespaceType{"user", "mount", "pid", "network", "ipc", "uts", "cgroup"} {
		spec.Linux.Namespaces = append(spec.Linux.Namespaces, specs.LinuxNamespace{Type: kind})
	}
	return spec
}

// stateDir is in memory, as /run would be.
func stateDir(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "bench")
	must(t, err)
	t.Cleanup(func() { must(t, os.RemoveAll(dir)) })
	return dir
}

func podman(t *testing.T, image, workspace string) peer {
	store, ref := newPodmanStore(t), sandboxtest.Image(t, image)
	_, err := store.pull(ref)
	must(t, err)
	flags := []string{"--volume", workspace + ":/workspace", "--workdir", "/workspace"}
	limited := cgroups.IsCgroup2UnifiedMode()
	if limited {
		flags = append(flags, fmt.Sprint("--memory=", memoryLimit), "--cpus=1", fmt.Sprint("--pids-limit=", pidsLimit))
	}
	return peer{label("podman run", limited), func(argv []string) *exec.Cmd {
		return store.run(slices.Concat(flags, []string{ref}, argv)...)
	}}
}

// podmanStore makes podman commands on an image store that lasts for one test.
type podmanStore func(args ...string) *exec.Cmd

func newPodmanStore(t *testing.T) podmanStore {
	if os.Geteuid() == 0 {
		t.Fatal("root's podman would make cgroups outside ours: run the benchmark without AS_USER")
	}
	path, state := tool(t, "podman"), stateDir(t)
	flags := []string{"--root", sandboxtest.TempDir(t), "--runroot", state + "/run", "--tmpdir", state + "/tmp",
		"--storage-driver", "overlay", "--events-backend", "none"}
	env := os.Environ()
	if !cgroups.IsCgroup2UnifiedMode() {
		flags = append(flags, "--cgroup-manager", "cgroupfs", "--runtime", tool(t, "runc"))
		env = append(env, "XDG_RUNTIME_DIR="+state)
	}
	store := podmanStore(func(args ...string) *exec.Cmd {
		cmd := exec.Command(path, slices.Concat(flags, args)...)
		cmd.Env = env
		return cmd
	})
	locks := fmt.Sprint("/dev/shm/libpod_rootless_lock_", os.Geteuid())
	if _, err := os.Stat(locks); errors.Is(err, fs.ErrNotExist) {
		t.Cleanup(func() { os.Remove(locks) })
	}
	t.Cleanup(func() {
		err := store.clear()
		// podman leaves a process that holds its user namespace.
		if text, _ := os.ReadFile(state + "/tmp/pause.pid"); len(text) > 0 {
			pid, parseErr := strconv.Atoi(string(text))
			must(t, parseErr)
			must(t, syscall.Kill(pid, syscall.SIGKILL))
		}
		must(t, err)
	})
	return store
}

func (s podmanStore) pull(ref string) (string, error) {
	return output(s("pull", "--quiet", fmt.Sprint("--tls-verify=", sandboxtest.PublicImages()), ref))
}

// run sets ulimits, as podman's own may be above the hard ones.
func (s podmanStore) run(args ...string) *exec.Cmd {
	return s(append([]string{"run", "--rm", "--pull=never", "--network=none", "--log-driver=none",
		"--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"}, args...)...)
}

func (s podmanStore) clear() error {
	_, err := output(s("rmi", "--all", "--force"))
	return err
}

// rootOf returns an image's files. They lie beside the shared data directory, and are kept when it is.
func rootOf(t *testing.T, image string) string {
	root := sandboxtest.New(t, "").DataDir + "-root-" + image
	if _, err := os.Stat(root); err == nil {
		return root
	}
	store, ref := newPodmanStore(t), sandboxtest.Image(t, image)
	_, err := store.pull(ref)
	must(t, err)
	archive, staging := filepath.Join(t.TempDir(), "root.tar"), root+"-"+rand.Text()
	must(t, os.MkdirAll(staging+"/workspace", 0o755))
	for _, cmd := range []*exec.Cmd{
		store("create", "--name", "export", ref, "true"),
		store("export", "--output", archive, "export"),
		exec.Command("tar", "-C", staging, "-xf", archive),
	} {
		_, err := output(cmd)
		must(t, err)
	}
	must(t, errors.Join(os.Remove(archive), os.Rename(staging, root)))
	syscall.Sync() // or the writing back would fall into the samples
	return root
}
