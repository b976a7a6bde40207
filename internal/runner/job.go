// Package runner takes a job from request to result: it finds the image, installs the dependencies,
// takes a sandbox from the pool, and runs the code under its limits.
//
// What the program or its install does is a Result. An error means that the job was refused, or that we failed.
package runner

import (
	"errors"
	"io"
	"time"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

// Errors that a front door tells apart. Each is wrapped in a text for the caller.
var (
	ErrInvalid  = errors.New("invalid job")
	ErrTooLarge = errors.New("job too large")
	ErrBusy     = errors.New("every slot is taken")
	ErrNoREPL   = errors.New("no such REPL")
)

// Job is one thing to run. Zero values mean the operator's settings.
type Job struct {
	// Command is a shell line for the exec image. Without it, the job is Code in Language.
	Command  string
	Language string
	Code     string
	Sources  []Source

	// Deps holds lists of packages, each written as CODE_DEPS is.
	Deps     []string
	DepsFile string
	Image    string
	Network  string
	// Trusted says that the operator chose Image and Network, so the rules for callers do not apply.
	Trusted bool

	Env   map[string]string
	Args  []string
	Stdin io.Reader

	// Timeout bounds the run stage. The front door sets it: its defaults and caps are its own.
	Timeout time.Duration
	CPUTime time.Duration
	Memory  int64
	Pids    int
	// Queue is how long the job may wait for a slot before ErrBusy.
	Queue time.Duration

	// Workspace makes the job run in that identity's resident sandbox. Without it the sandbox is a one-off.
	Workspace *workspace.Workspace
	REPL      string
	Cases     []Case
	// Exact makes trailing white space count when a case's output is compared.
	Exact bool
	// Plots makes matplotlib's show() save a PNG in ARTIFACT_DIR, as it always does in a REPL.
	Plots bool

	// Stdout and Stderr get the whole output as it happens, and Progress that of pulls and installs.
	// Each may be nil. They may be called at once from several goroutines, never after Run returns,
	// and a write that blocks holds the program up.
	Stdout, Stderr, Progress io.Writer

	// Admitted, if set, is called once the job is valid and has its turn and its slot.
	Admitted func() error
	// Prepare may fill a one-off's /workspace before the code runs.
	Prepare func(*workspace.Dir) error
	// Collect may read a one-off's ARTIFACT_DIR after the code ran, however it ended.
	// Without it, Result.Files holds those files with their content.
	Collect func(*workspace.Dir, *Result) error
}

// Source is a file placed beside the main one.
type Source struct {
	Path    string `json:"path"`
	Content string `json:"content"`
}

// Case is one input for a program that is compiled once.
type Case struct {
	Stdin          string   `json:"stdin"`
	Args           []string `json:"args"`
	ExpectedStdout *string  `json:"expected_stdout"`
}
