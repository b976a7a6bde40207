package cli_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/console"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// shell returns a bash command line with env's settings, in which "$0" is sandboxd.
func shell(t *testing.T, env *sandboxtest.Env, line string, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "bash", append([]string{"-c", line, sandboxtest.Binary(t)}, args...)...)
	cmd.Env = env.Command().Env
	return cmd
}

func TestRunTalksToAStdinThatStaysOpen(t *testing.T) {
	cmd := sandboxtest.New(t, "").Command("run", script(t, `echo name; read name; echo "hello $name"`))
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
		t.Fatal(err)
	}
	lines := bufio.NewReader(stdout)
	question, _ := lines.ReadString('\n')
	fmt.Fprintln(stdin, "you")
	answer, _ := io.ReadAll(lines)
	if err := cmd.Wait(); err != nil || question != "name\n" || string(answer) != "hello you\n" {
		t.Errorf("got %q, then %q, then %v", question, answer, err)
	}
}

func TestRunInAShell(t *testing.T) {
	env := sandboxtest.NewFresh(t, "")
	run := func(line, code string) output { return sandboxtest.Capture(t, shell(t, env, line, script(t, code))) }
	wantExactly(t, run(`"$0" run "$1" | head -1; exit ${PIPESTATUS[0]}`, "yes"), output{Stdout: "y\n", Code: 141})
	wantExactly(t, run(`"$0" run "$1" <&-`, "cat; echo end"), output{Stdout: "end\n"})
	wantExactly(t, run(`"$0" run -l sh --config <(cat "$SANDBOXD_CONFIG") <(cat "$1")`, "echo piped"), output{Stdout: "piped\n"})
	wantMessage(t, run(`"$0" run "$1" >/dev/full`, "echo lost"), 125, "no space left")
	wantNoRunDirectory(t, env)
}

func wantNoRunDirectory(t *testing.T, env *sandboxtest.Env) {
	t.Helper()
	if left, err := os.ReadDir(filepath.Join(env.DataDir, "run")); len(left) > 0 || err != nil {
		t.Errorf("run directories left: %v, %v", left, err)
	}
}

func startSleeper(t *testing.T, env *sandboxtest.Env) *sandboxtest.Process {
	t.Helper()
	p := sandboxtest.Start(t, env.Command("run", "--timeout", "1h", script(t, "echo started; sleep 3600")))
	sandboxtest.WaitFor(t, "the program to start", func() bool { return p.Log() != "" })
	return p
}

func TestSignalEndsRunAndLeavesNothing(t *testing.T) {
	env := sandboxtest.NewFresh(t, "")
	for _, sig := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		p := startSleeper(t, env)
		if err := p.Cmd.Process.Signal(sig); err != nil {
			t.Fatal(err)
		}
		if code := p.Wait(); code != 128+int(sig) || p.Log() != "started\n" {
			t.Errorf("%v: exit code %d, output %q", sig, code, p.Log())
		}
		wantNoRunDirectory(t, env)
	}

	startSleeper(t, env).Kill()
	sandboxtest.WaitFor(t, "a start to clear what kill -9 left", func() bool {
		wantExactly(t, env.Run("", "run", script(t, "echo next")), output{Stdout: "next\n"})
		left, _ := os.ReadDir(filepath.Join(env.DataDir, "run"))
		return len(left) == 0
	})
}

// onTerminal runs cmd on a new terminal, and returns what types on it and what waits for a text on it.
func onTerminal(t *testing.T, cmd *exec.Cmd) (keyboard io.Writer, await func(text string)) {
	t.Helper()
	screen, name, err := console.NewPty()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = screen.Close() })
	terminal, err := os.OpenFile(name, os.O_RDWR|syscall.O_NOCTTY, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer terminal.Close()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	shown := bufio.NewReader(screen)
	return screen, func(text string) {
		t.Helper()
		var seen strings.Builder
		for !strings.HasSuffix(seen.String(), text) {
			b, err := shown.ReadByte()
			if err != nil {
				t.Fatalf("the terminal never showed %q, only %q", text, seen.String())
			}
			seen.WriteByte(b)
		}
	}
}

func TestRunOnATerminal(t *testing.T) {
	env := sandboxtest.New(t, "")
	t.Run("prompt and Ctrl-C", func(t *testing.T) {
		cmd := env.Command("run", script(t, `printf 'name? '; read name; echo "hello $name"; sleep 3600`))
		keyboard, await := onTerminal(t, cmd)
		await("name? ")
		fmt.Fprintln(keyboard, "you")
		await("hello you")
		fmt.Fprint(keyboard, "\x03")
		if _ = cmd.Wait(); cmd.ProcessState.ExitCode() != 130 {
			t.Errorf("ended with %v, want exit code 130", cmd.ProcessState)
		}
	})
	t.Run("in the background", func(t *testing.T) {
		cmd := shell(t, env, `set -m; "$0" run "$1" & wait $!; echo "status $?."`, script(t, "sleep 0.3; exit 5"))
		_, await := onTerminal(t, cmd)
		await("status 5.")
		if err := cmd.Wait(); err != nil {
			t.Error(err)
		}
	})
}
