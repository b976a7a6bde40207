// Package cli_test drives the commands of the built sandboxd.
package cli_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

type output = sandboxtest.Output

func script(t *testing.T, code string) string {
	t.Helper()
	return sandboxtest.WriteFile(t, "script.sh", code)
}

func wantExactly(t *testing.T, got, want output) {
	t.Helper()
	if got != want {
		t.Errorf("got %v\nwant %v", got, want)
	}
}

// wantMessage checks the exit code, and that stderr holds each text.
func wantMessage(t *testing.T, got output, code int, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if got.Code != code || !strings.Contains(got.Stderr, text) {
			t.Errorf("got %v\nwant exit code %d and %q on stderr", got, code, text)
		}
	}
}

func TestRunPassesStreamsAndExitCodeThrough(t *testing.T) {
	env := sandboxtest.New(t, "")
	binary := strings.Repeat("\x00\xff\r\nline", 1<<17)
	wantExactly(t, env.Run(binary, "run", script(t, "cat; printf oops >&2; exit 7")), output{Stdout: binary, Stderr: "oops", Code: 7})
}

func TestRunFindsTheLanguage(t *testing.T) {
	env := sandboxtest.New(t, "")
	want := output{Stdout: "42\n"}
	wantExactly(t, env.Run("", "run", sandboxtest.WriteFile(t, "A.PY", "print(42)")), want)
	wantExactly(t, env.Run("", "run", "--language", "Python", script(t, "print(42)")), want)
	wantExactly(t, env.Run("echo 42; cat", "run", "-l", "sh", "-"), want)
	wantExactly(t, env.Run("echo 42", "run", "-default-language", "sh", "-"), want)
	wantExactly(t, env.Run("\xff\xfee\x00c\x00h\x00o\x00 \x004\x002\x00\r\x00\n\x00", "run", "-l", "sh", "-"), want)
}

func TestRunArgumentsAndVariables(t *testing.T) {
	env := sandboxtest.New(t, "")
	env.Vars = []string{"PASSED=yes", "KEPT_BACK=no"}
	file := script(t, `printf '<%s>' "$@" "$A" "$PASSED" "$KEPT_BACK"`)
	wantExactly(t, env.Run("", "run", "--env", "A=1,2=$(x) ", "-e", "PASSED", file, "a b", "", "--help", "-v", "--", "*"),
		output{Stdout: "<a b><><--help><-v><--><*><1,2=$(x) ><yes><>"})

	late := env.Run("", "run", file, "--timeout=5", "-config")
	wantMessage(t, late, 0, "--timeout follows the file", "-config follows the file")
	if want := "<--timeout=5><-config><><><>"; late.Stdout != want {
		t.Errorf("stdout = %q, want %q", late.Stdout, want)
	}
	wantExactly(t, env.Run("", "run", file, "--", "--json"), output{Stdout: "<--json><><><>"})
}

func TestRunNamesTheLimitThatEndedTheProgram(t *testing.T) {
	env := sandboxtest.New(t, "")
	wantMessage(t, env.Run("", "run", "--timeout", "0.3", script(t, "sleep 1000")), 124, "sandboxd: ", "--timeout")
	wantMessage(t, env.Run("", "run", script(t, "kill -SEGV $$")), 139, "segmentation fault")
	hog := sandboxtest.WriteFile(t, "hog.py", "import sys; sys.stderr.write('half a line'); b'x' * (1 << 30)")
	wantMessage(t, env.Run("", "run", "-memory", "64m", hog), 137, "half a line\nsandboxd: ", "--memory")
	if got := env.Run("", "run", "--pids-limit=8", script(t, "for i in $(seq 100); do sleep 1000 & done")); got.Code == 0 || !strings.Contains(got.Stderr, "--pids-limit") {
		t.Errorf("past the pids limit: %v", got)
	}
	if got := env.Run("", "run", "--disk-limit=1M", script(t, "head -c 9000000 /dev/zero >big")); got.Code == 0 || !strings.Contains(got.Stderr, "--disk-limit") {
		t.Errorf("past the disk limit: %v", got)
	}
}

func TestRunsOwnFailuresAre125(t *testing.T) {
	env, file := sandboxtest.New(t, ""), script(t, "echo ran")
	for want, args := range map[string][]string{
		"name a file":                {},
		"not defined: -bogus":        {"--bogus", file},
		"gone.py: no such file":      {"gone.py"},
		"is a directory":             {"-l", "sh", t.TempDir()},
		"larger than 16 MiB":         {"-l", "sh", "/dev/zero"},
		"cannot tell the language":   {"-"},
		"unknown language":           {"-l", "cobol", file},
		`--timeout: bad value "0"`:   {"--timeout", "0", file},
		`--memory: bad value "lots"`: {"--memory", "lots", file},
		`"UNSET" is not set`:         {"--env", "UNSET", file},
		"--deps-file: open gone":     {"--deps-file", "gone", file},
		"--file: stat gone":          {"--file", "gone", file},
		"would both be named":        {"--file", file, "--file", script(t, ""), file},
		"holds sandboxd's data":      {"--file", filepath.Dir(env.DataDir), file},
		"--artifacts: mkdir":         {"--artifacts", file + "/below", file},
		"no-such-image":              {"--image", strings.Replace(sandboxtest.Image(t, "shell"), ":latest", "", 1) + "-no-such-image", "--pull-policy", "never", file},
	} {
		got := env.Run("", append([]string{"run"}, args...)...)
		wantMessage(t, got, 125, want)
		if got.Stdout != "" {
			t.Errorf("%s: stdout = %q", want, got.Stdout)
		}
	}
}

func TestRunShowsWhyAnInstallOrCompileFailed(t *testing.T) {
	env := sandboxtest.New(t, "install_network: none")
	// As `pip freeze > requirements.txt` saves it in PowerShell.
	list, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String("no-such-package\r\n")
	if err != nil {
		t.Fatal(err)
	}
	got := env.Run("", "run", "--deps-file", sandboxtest.WriteFile(t, "requirements.txt", list), sandboxtest.WriteFile(t, "a.py", "print('ran')"))
	wantMessage(t, got, 125, "No matching distribution found for no-such-package")
	if got.Stdout != "" || strings.Count(got.Stderr, "No matching distribution") != 1 {
		t.Errorf("want no output and the log once: %v", got)
	}
	wantMessage(t, env.Run("", "run", sandboxtest.WriteFile(t, "a.c", "int main() { return missing; }")), 1, "undeclared")
}

func writeTree(t *testing.T, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, []byte(content), 0o700); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

// runIn runs sandboxd with dir as its working directory.
func runIn(t *testing.T, env *sandboxtest.Env, dir string, args ...string) output {
	t.Helper()
	cmd := env.Command(args...)
	cmd.Dir = dir
	return sandboxtest.Capture(t, cmd)
}

func TestRunPlacesFilesBesideTheCode(t *testing.T) {
	env := sandboxtest.New(t, "user: '1000:1000'")
	dir := writeTree(t, map[string]string{
		"a,b %41.txt": "1", "data/deep/x": "2", "tool": "#!/bin/sh\nprintf 3",
		"main.sh": "cat a,* data/deep/x; ./tool; touch data/new; cat data/link 2>/dev/null; true\r\n",
	})
	if err := os.Symlink(sandboxtest.WriteFile(t, "canary", "canary"), filepath.Join(dir, "data", "link")); err != nil {
		t.Fatal(err)
	}
	want := output{Stdout: "123"}
	wantExactly(t, runIn(t, env, dir, "run", "--file", "a,b %41.txt", "--file", "data/", "--file", dir+"/tool", "main.sh"), want)
	wantExactly(t, runIn(t, env, dir, "run", "--file", ".", "main.sh"), want)
	wantMessage(t, runIn(t, env, dir, "run", "--file", "main.sh", script(t, "")), 125, "main.sh")
	wantMessage(t, runIn(t, env, dir, "run", "--disk-limit", "1K", "--file", "data", "main.sh"), 125, "--disk-limit")
}

func TestRunCompilesTheFilesBesideTheCode(t *testing.T) {
	env := sandboxtest.New(t, "")
	dir := writeTree(t, map[string]string{
		"prog.c": "#include \"lib.h\"\nint main() { return answer(); }", "lib.h": "int answer(void);", "lib.c": "int answer(void) { return 42; }",
	})
	wantExactly(t, runIn(t, env, dir, "run", "--file", "lib.c", "--file", "lib.h", "prog.c"), output{Code: 42})
	wantExactly(t, runIn(t, env, dir, "run", "--file", ".", "prog.c"), output{Code: 42})
}

const makeArtifacts = `cd "$ARTIFACT_DIR"; mkdir sub; printf one >sub/a; printf two >b; chmod 4755 b; ln -s /etc/passwd link; mkfifo pipe; printf done`

func TestRunArtifacts(t *testing.T) {
	env, file := sandboxtest.New(t, ""), script(t, makeArtifacts)
	wantMessage(t, env.Run("", "run", file), 0, "discarded 2 file(s)", "--artifacts")

	dir := filepath.Join(t.TempDir(), "new", "out")
	wantExactly(t, env.Run("", "run", "--artifacts", dir, file), output{Stdout: "done"})
	if entries, _ := os.ReadDir(dir); len(entries) != 2 {
		t.Errorf("saved %v, want b and sub", entries)
	}
	if got, err := os.ReadFile(filepath.Join(dir, "sub", "a")); string(got) != "one" {
		t.Errorf("sub/a = %q, %v", got, err)
	}
	if info, err := os.Stat(filepath.Join(dir, "b")); err != nil || info.Mode()&(os.ModeSetuid|0o100) != 0o100 {
		t.Errorf("b is %v, %v: want it executable and not setuid", info, err)
	}
	if err := os.RemoveAll(dir); err != nil {
		t.Errorf("the artifacts are not the user's: %v", err)
	}
	wantMessage(t, env.Run("", "run", "--artifacts", dir, "--max-artifact-bytes", "4", file), 125, "1 of 2 files", "--max-artifact-bytes")
}

func TestRunJSON(t *testing.T) {
	got := sandboxtest.New(t, "").Run("", "run", "--json", script(t, makeArtifacts+"; printf '<e>' >&2; exit 3"))
	var reply sandboxtest.Reply
	if err := json.Unmarshal([]byte(got.Stdout), &reply); err != nil || got.Code != 3 || got.Stderr != "" {
		t.Fatalf("%v: %v", err, got)
	}
	if reply.Stdout != "done" || reply.Stderr != "<e>" || reply.ExitCode != 3 || reply.Reason != "exited" ||
		len(reply.Files) != 2 || reply.Files[1].Name != "sub/a" || string(reply.Files[1].Content) != "one" {
		t.Errorf("result = %s", got.Stdout)
	}
}
