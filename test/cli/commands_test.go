package cli_test

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/crane"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// wantPrinted checks the exit code, and that stdout holds each text.
func wantPrinted(t *testing.T, got output, code int, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if got.Code != code || !strings.Contains(got.Stdout, text) {
			t.Errorf("got %v\nwant exit code %d and %q on stdout", got, code, text)
		}
	}
}

func TestHelpVersionAndCompletion(t *testing.T) {
	env := sandboxtest.New(t, "")
	env.Vars = []string{"RUNBOX_API_KEY=s3cret"}
	wantPrinted(t, env.Run("", "version"), 0, "sandboxd ", "linux/")
	wantPrinted(t, env.Run(""), 0, "run", "serve", "poll", "mcp", "image", "doctor", "reset", "completion")
	wantPrinted(t, env.Run("", "run", "--help"), 0, "--memory SIZE", "(default: 512m) [$CODE_MEMORY]", "--data-dir")
	if help := env.Run("", "serve", "--help").Stdout; !strings.Contains(help, "$RUNBOX_API_KEY") || strings.Contains(help, "s3cret") {
		t.Errorf("the help must name the key's variable and not its value:\n%s", help)
	}
	wantMessage(t, env.Run("", "image", "lsx"), 1, `unknown command "lsx"`)
	wantMessage(t, env.Run("", "serve", "--allow-anonymous", "false"), 1, "takes no arguments")

	wantExactly(t, sandboxtest.Capture(t, shell(t, env, `source <("$0" completion bash) && complete -p sandboxd >/dev/null`)), output{})
	wantPrinted(t, env.Run("", "image", "--generate-shell-completion"), 0, "pull", "prune")
	wantPrinted(t, env.Run("", "run", "--pids", "--generate-shell-completion"), 0, "--pids-limit")
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	env, file := sandboxtest.New(t, "user: '1001'"), script(t, "id -u")
	wantExactly(t, env.Run("", "run", file), output{Stdout: "1001\n"})
	env.Vars = []string{"CODE_USER=1002"}
	wantExactly(t, env.Run("", "run", file), output{Stdout: "1002\n"})
	wantExactly(t, env.Run("", "run", "-user", "1003", file), output{Stdout: "1003\n"})
}

func TestGeneralFlagsGoBeforeOrAfterTheCommand(t *testing.T) {
	env, bad := sandboxtest.New(t, ""), sandboxtest.WriteFile(t, "bad.yaml", "\nmemroy: 1g")
	wantMessage(t, env.Run("", "--config", bad, "image", "ls"), 1, `bad.yaml:2: unknown key "memroy": did you mean memory?`)
	wantMessage(t, env.Run("", "serve", "-config="+bad), 1, "memroy")
	for _, args := range [][]string{{"--data-dir", filepath.Dir(bad), "image", "ls"}, {"image", "ls", "--data-dir", filepath.Dir(bad)}} {
		wantMessage(t, env.Run("", args...), 1, "it is not sandboxd's")
	}
}

func TestRunboxsDirectoryStopsTheStart(t *testing.T) {
	env := sandboxtest.New(t, "")
	env.Vars = []string{"RUNBOX_ROOT=" + writeTree(t, map[string]string{"state/runbox.db": ""})}
	wantMessage(t, env.Run("", "serve", "--addr", "127.0.0.1:0"), 1, "it is Runbox's", "docs/migrating.md")
}

func TestInsecureIsLogged(t *testing.T) {
	got := sandboxtest.NewFresh(t, "insecure: [no-cgroups, single-uid]").Run("", "run", script(t, "echo ran"))
	wantMessage(t, got, 0, "no memory, CPU or process limits", "this user's own uid")
	wantPrinted(t, got, 0, "ran")
}

func cachedNames(t *testing.T, env *sandboxtest.Env) string {
	t.Helper()
	var entries []struct{ Names []string }
	got := env.Run("", "image", "ls", "--json")
	if err := json.Unmarshal([]byte(got.Stdout), &entries); err != nil || entries == nil {
		t.Fatalf("%v: %v", err, got)
	}
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Names...)
	}
	return strings.Join(names, " ")
}

func TestImageCommands(t *testing.T) {
	env, ref, file := sandboxtest.NewFresh(t, ""), sandboxtest.Image(t, "shell"), script(t, "echo ran")
	wantPrinted(t, env.Run("", "image", "pull", "sh"), 0, "sh is ready")
	wantPrinted(t, env.Run("", "image", "ls"), 0, "KIND", ref)
	wantExactly(t, env.Run("", "run", "--pull-policy", "never", file), output{Stdout: "ran\n"})

	sleeper := startSleeper(t, env)
	wantMessage(t, env.Run("", "image", "rm", ref), 1, "in use")
	wantPrinted(t, env.Run("", "image", "prune", "--all"), 0, "freed 0B")
	sleeper.Stop()

	wantPrinted(t, env.Run("", "image", "prune"), 0, "freed 0B")
	wantPrinted(t, env.Run("", "image", "prune", "--all", "--unused-for", "7d"), 0, "freed 0B")
	removed := env.Run("", "image", "rm", "absent", "bash")
	wantMessage(t, removed, 1, "absent")
	wantPrinted(t, removed, 1, "removed image")
	if names := cachedNames(t, env); names != "" {
		t.Errorf("still cached: %s", names)
	}
	wantMessage(t, env.Run("", "image", "pull"), 1, "usage: sandboxd image pull")
}

func TestImageLoad(t *testing.T) {
	env, archive := sandboxtest.NewFresh(t, "pull_policy: never"), filepath.Join(t.TempDir(), "saved.tar")
	image, err := crane.Pull(sandboxtest.Image(t, "shell"))
	if err != nil {
		t.Fatal(err)
	}
	if err := crane.Save(image, "example.test/saved:1", archive); err != nil {
		t.Fatal(err)
	}
	wantPrinted(t, env.Run("", "image", "load", archive), 0, "loaded example.test/saved:1")
	wantPrinted(t, sandboxtest.Capture(t, shell(t, env, `gzip <"$1" | "$0" image load --name example.test/piped -`, archive)), 0, "loaded example.test/piped")
	wantExactly(t, env.Run("", "run", "--image", "example.test/piped", script(t, "echo ran")), output{Stdout: "ran\n"})
	wantPrinted(t, env.Run("", "image", "prune", "--all"), 0, "removed image")
	if names := cachedNames(t, env); names != "" {
		t.Errorf("still cached: %s", names)
	}
}

func TestReset(t *testing.T) {
	env := sandboxtest.NewFresh(t, "")
	wantPrinted(t, env.Run("", "reset"), 0, "nothing to delete")
	sleeper := startSleeper(t, env)
	wantMessage(t, env.Run("", "reset", "--yes"), 1, "another sandboxd is using")
	sleeper.Stop()
	wantMessage(t, env.Run("n\n", "reset"), 1, "Delete "+env.DataDir, "nothing was deleted")
	wantMessage(t, env.Run("", "reset"), 1, "--yes")
	wantMessage(t, env.With(t, "directory: /elsewhere").Run("n\n", "reset"), 1, `unknown key "directory"`)
	if names := cachedNames(t, env); names == "" {
		t.Error("a refused reset emptied the cache")
	}

	// With other ids than the directory's, a start is refused and a reset works.
	wantMessage(t, env.Run("", "image", "ls", "--insecure", "single-uid"), 1, "it was made with the subordinate ids", "sandboxd reset")
	wantPrinted(t, env.Run("Yes\r\n", "reset", "--insecure", "single-uid"), 0, "deleted")
	if _, err := os.Lstat(env.DataDir); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("after the reset: %v", err)
	}

	foreign := sandboxtest.WriteFile(t, "thesis.tex", "")
	wantMessage(t, env.Run("", "reset", "--yes", "--data-dir", filepath.Dir(foreign)), 1, "not a sandboxd data directory")
	if _, err := os.Stat(foreign); err != nil {
		t.Error(err)
	}
}
