package sandboxtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"
)

// Key is the API key in an Env's settings.
const Key = "sandboxtest-key-0123456789abcdef"

// Env is one installation of sandboxd: a settings file and a data directory.
type Env struct {
	DataDir    string
	ConfigFile string
	// Vars holds NAME=value entries for every later command.
	Vars []string
	// Within is a process in whose namespaces every later command runs, or 0.
	Within int

	t testing.TB
}

// New returns an Env whose images are the stand-ins, on a data directory that tests share so that each
// image is unpacked once. Keys in extraYAML replace the defaults; those under images, one by one.
func New(t testing.TB, extraYAML string) *Env {
	t.Helper()
	return newEnv(t, provided(t, "DATA"), extraYAML)
}

// NewFresh is New with a data directory of its own, which does not exist yet.
func NewFresh(t testing.TB, extraYAML string) *Env {
	t.Helper()
	return newEnv(t, filepath.Join(TempDir(t), "data"), extraYAML)
}

// With returns an Env on the same data directory with other settings, whose commands belong to t.
func (e *Env) With(t testing.TB, extraYAML string) *Env {
	t.Helper()
	return newEnv(t, e.DataDir, extraYAML)
}

// settings is the part of the file that has defaults here.
type settings struct {
	DataDir string               `yaml:"data_dir"`
	APIKey  string               `yaml:"api_key"`
	Images  map[string]string    `yaml:"images"`
	Others  map[string]yaml.Node `yaml:",inline"`
}

func newEnv(t testing.TB, dataDir, extraYAML string) *Env {
	t.Helper()
	s := settings{DataDir: dataDir, APIKey: Key, Images: maps.Clone(imageOf)}
	for language, name := range s.Images {
		s.Images[language] = Image(t, name)
	}
	if err := yaml.Unmarshal([]byte(extraYAML), &s); err != nil {
		t.Fatalf("the test's settings: %v", err)
	}
	text, err := yaml.Marshal(s)
	if err != nil {
		t.Fatal(err)
	}
	e := &Env{DataDir: s.DataDir, ConfigFile: filepath.Join(t.TempDir(), "sandboxd.yaml"), t: t}
	if err := os.WriteFile(e.ConfigFile, text, 0o600); err != nil {
		t.Fatal(err)
	}
	return e
}

// Command returns a sandboxd command with these settings. It is killed, at the latest, when the test ends.
func (e *Env) Command(args ...string) *exec.Cmd {
	return e.command(e.t.Context(), args)
}

func (e *Env) command(ctx context.Context, args []string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, Binary(e.t), args...)
	cmd.Env = slices.Concat(slices.DeleteFunc(os.Environ(), isSetting), []string{"SANDBOXD_CONFIG=" + e.ConfigFile}, e.Vars)
	cmd.WaitDelay = 30 * time.Second
	if e.Within != 0 {
		return Enter(e.Within, cmd)
	}
	return cmd
}

// isSetting finds the developer's own settings, which would beat the test's file.
func isSetting(entry string) bool {
	prefix, _, _ := strings.Cut(entry, "_")
	return slices.Contains([]string{"SANDBOXD", "RUNBOX", "CODE"}, prefix)
}

// Output is how a command went. Code is -1 if a signal ended it.
type Output struct {
	Stdout, Stderr string
	Code           int
}

func (o Output) String() string {
	return fmt.Sprintf("exit code %d\nstdout: %.4000q\nstderr: %.4000s", o.Code, o.Stdout, o.Stderr)
}

// Run runs a sandboxd command to its end.
func (e *Env) Run(stdin string, args ...string) Output {
	e.t.Helper()
	cmd := e.Command(args...)
	cmd.Stdin = strings.NewReader(stdin)
	return Capture(e.t, cmd)
}

// Pull gets an image, or a language's, and warms it up.
func (e *Env) Pull(name string) *Env {
	e.t.Helper()
	if out := e.Run("", "image", "pull", name); out.Code != 0 {
		e.t.Fatal(out)
	}
	return e
}

// Capture runs any command to its end. It fails the test only if the command cannot be run.
func Capture(t testing.TB, cmd *exec.Cmd) Output {
	t.Helper()
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	var exit *exec.ExitError
	if err := cmd.Run(); err != nil && !errors.As(err, &exit) {
		t.Fatalf("%s: %v\n%s", cmd, err, &stderr)
	}
	return Output{Stdout: stdout.String(), Stderr: stderr.String(), Code: cmd.ProcessState.ExitCode()}
}

// WriteFile writes a file into a new temporary directory, and returns its path.
func WriteFile(t testing.TB, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}
