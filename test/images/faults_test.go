package images_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// stallHalfway serves half of the image's first layer, and the rest once resume is called.
func stallHalfway(t *testing.T, image it.Image) (reg *it.Registry, resume func()) {
	reg, gate, layer := it.NewRegistry(t), make(chan struct{}), image.Layers[0]
	reg.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if !it.AsksFor(r, layer) || r.Header.Get("Range") != "" {
			return false
		}
		it.SendPart(w, layer, len(layer)/2)
		select {
		case <-gate:
			_, _ = w.Write(layer[len(layer)/2:])
		case <-r.Context().Done():
		}
		return true
	})
	return reg, sync.OnceFunc(func() { close(gate) })
}

func waitForFiles(t *testing.T, env *sandboxtest.Env) {
	sandboxtest.WaitFor(t, "a half-made image", func() bool {
		files, _ := filepath.Glob(filepath.Join(env.DataDir, "images/staging/*/tree/root/*"))
		return len(files) > 0
	})
}

// large has enough in its first layer for files to be made from the first half.
func large() it.Image { return it.New(it.Tar(it.File("f", it.Noise(4<<20)))) }

func TestInterruptedPullLeavesNothing(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGINT} {
		t.Run(signal.String(), func(t *testing.T) {
			env, image := sandboxtest.NewFresh(t, ""), large()
			reg, resume := stallHalfway(t, image)
			ref := reg.Add("app:1", image)
			pull := sandboxtest.Start(t, env.Command("image", "pull", ref))
			waitForFiles(t, env)
			check(t, pull.Cmd.Process.Signal(signal))
			if pull.Wait() == 0 {
				t.Error("the pull reported success")
			}
			if left := unfinished(t, env); signal == syscall.SIGINT && len(left) > 0 {
				t.Errorf("left %v", left)
			}
			// A killed launcher's supervisor follows it a moment later.
			sandboxtest.WaitFor(t, "a later start to clear up", func() bool { return len(list(t, env)) > 0 || len(unfinished(t, env)) == 0 })
			wantImages(t, env)
			resume()
			succeed(t, env, "image", "pull", ref)
			wantImages(t, env, image)
		})
	}
}

func TestKillAtAnyMomentLeavesAWholeImageOrNone(t *testing.T) {
	env, image := sandboxtest.NewFresh(t, ""), shellSaying(t, "gzip", "whole")
	ref := it.NewRegistry(t).Add("app:1", image)
	start := time.Now()
	succeed(t, env, "image", "pull", ref)
	took := time.Since(start)
	const moments = 12
	for i := range time.Duration(moments) {
		succeed(t, env, "image", "prune", "--all")
		pull := sandboxtest.Start(t, env.Command("image", "pull", ref))
		time.Sleep(took * i / moments)
		pull.Kill()
		wantMotd(t, env, ref, "whole")
	}
	wantImages(t, env, image)
}

func TestProcessesShareOnePull(t *testing.T) {
	env, image := sandboxtest.NewFresh(t, ""), large()
	reg, resume := stallHalfway(t, image)
	ref := reg.Add("app:1", image)
	var pulls []*sandboxtest.Process
	for range 4 {
		pulls = append(pulls, sandboxtest.Start(t, env.Command("image", "pull", ref)))
	}
	waitForFiles(t, env)
	succeed(t, env, "image", "prune", "--all")
	resume()
	for _, pull := range pulls {
		if code := pull.Wait(); code != 0 {
			t.Errorf("exit code %d", code)
		}
	}
	downloads := 0
	for _, r := range reg.Requests(it.Digest(image.Layers[0])) {
		if r.Header.Get("Range") == "" {
			downloads++
		}
	}
	if downloads != 1 {
		t.Errorf("the layer was downloaded %d times", downloads)
	}
	wantImages(t, env, image)
}

func TestRefusalsNameTheCause(t *testing.T) {
	image := large()
	stalled, _ := stallHalfway(t, image)
	reg := it.NewRegistry(t)
	good, wrong := reg.Add("good:1", image), reg.Add("wrong:1", image)
	reg.Set("/v2/wrong/blobs/"+it.Digest(image.Layers[0]), it.Tar(it.File("f", "swapped")))
	for cause, c := range map[string]struct{ settings, ref string }{
		"max_image_bytes":    {"max_image_bytes: 1MiB", good},
		"disk_reserve":       {"disk_reserve: 1000000GiB", good},
		"pull_timeout":       {"pull_timeout: 1s", stalled.Add("app:1", image)},
		"wrong digest":       {"", wrong},
		"out of the image":   {"", reg.Add("hostile:1", it.New(it.Tar(it.File("../../../x", ""))))},
		"connection refused": {"", sandboxtest.FreeAddr(t) + "/app:1"},
	} {
		t.Run(cause, func(t *testing.T) {
			env := sandboxtest.NewFresh(t, c.settings)
			fail(t, env, cause, "image", "pull", c.ref)
			wantImages(t, env)
		})
	}
}

func openTerminal(t *testing.T, columns uint16) (screen, program *os.File) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	t.Cleanup(func() { _ = screen.Close() })
	fd := int(screen.Fd())
	check(t, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	check(t, unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: 24, Col: columns}))
	number, err := unix.IoctlGetInt(fd, unix.TIOCGPTN)
	check(t, err)
	program, err = os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	return screen, program
}

func TestProgressBarOnATerminal(t *testing.T) {
	env, image := sandboxtest.NewFresh(t, ""), large()
	env.Vars = []string{"TERM=xterm"}
	reg, resume := stallHalfway(t, image)
	const columns = 40
	screen, program := openTerminal(t, columns)
	cmd := env.Command("image", "pull", reg.Add("app:1", image))
	cmd.Stderr = program
	check(t, cmd.Start())
	check(t, program.Close())
	waitForFiles(t, env)
	time.Sleep(200 * time.Millisecond) // long enough for the bar to be due again
	resume()
	shown, _ := io.ReadAll(screen) // a terminal ends with an error
	check(t, cmd.Wait())

	frames := strings.Split(string(shown), "\r\x1b[K")
	moved := regexp.MustCompile(`\[=+ *\] +[1-9]\d*% `)
	if len(frames) < 4 || !moved.MatchString(frames[len(frames)-2]) || !strings.HasPrefix(frames[len(frames)-1], "Unpacked") {
		t.Fatalf("the terminal got %q", frames)
	}
	for _, frame := range frames[1 : len(frames)-1] {
		if len(frame) >= columns {
			t.Errorf("%q would wrap", frame)
		}
	}
}
