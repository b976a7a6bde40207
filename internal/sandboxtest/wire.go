package sandboxtest

import "fmt"

// These types are written apart from the server's, so that a change of the wire format fails a test.

// Request is the body of /v1/exec or /v1/run.
type Request struct {
	Command        string            `json:"command,omitzero"`
	Language       string            `json:"language,omitzero"`
	Code           string            `json:"code,omitzero"`
	Sources        []Source          `json:"sources,omitzero"`
	Deps           []string          `json:"deps,omitzero"`
	DepsFile       string            `json:"deps_file,omitzero"`
	Image          string            `json:"image,omitzero"`
	Network        string            `json:"network,omitzero"`
	Env            map[string]string `json:"env,omitzero"`
	Args           []string          `json:"args,omitzero"`
	Stdin          string            `json:"stdin,omitzero"`
	TimeoutSeconds float64           `json:"timeout_seconds,omitzero"`
	CPUSeconds     float64           `json:"cpu_seconds,omitzero"`
	Memory         string            `json:"memory,omitzero"`
	PidsLimit      int               `json:"pids_limit,omitzero"`
	REPL           string            `json:"repl,omitzero"`
	Cases          []Case            `json:"cases,omitzero"`
	Exact          bool              `json:"exact,omitzero"`
}

// Source is a file placed beside the main one.
type Source struct {
	Path    string `json:"path"`
	Content string `json:"content"`
}

// Case is one input of a program.
type Case struct {
	Stdin          string   `json:"stdin,omitzero"`
	Args           []string `json:"args,omitzero"`
	ExpectedStdout *string  `json:"expected_stdout,omitzero"`
}

// Outcome is how one run of a program went.
type Outcome struct {
	ExitCode        int    `json:"exit_code"`
	Reason          string `json:"reason"`
	Message         string `json:"message"`
	Stdout          string `json:"stdout"`
	Stderr          string `json:"stderr"`
	StdoutTruncated bool   `json:"stdout_truncated"`
	StderrTruncated bool   `json:"stderr_truncated"`
	DurationMS      int64  `json:"duration_ms"`
	CPUMS           int64  `json:"cpu_ms"`
	MemoryPeakBytes int64  `json:"memory_peak_bytes"`
}

// Reply is the answer of /v1/exec or /v1/run, and what `sandboxd run --json` prints.
type Reply struct {
	Response `json:"-"`
	Outcome
	// Error is the code of an error's answer.
	Error          string       `json:"error"`
	Files          []File       `json:"files"`
	FilesTruncated bool         `json:"files_truncated"`
	Install        *Install     `json:"install"`
	REPL           *REPL        `json:"repl"`
	Cases          []CaseResult `json:"cases"`
}

func (r Reply) String() string { return fmt.Sprintf("%d %.4000s", r.Status, r.Body) }

// File is one that a job made or changed.
type File struct {
	Name    string `json:"name"`
	Path    string `json:"path"`
	Size    int64  `json:"size"`
	Content []byte `json:"content"`
}

// Install is how a job got its dependencies.
type Install struct {
	Cached     bool   `json:"cached"`
	DurationMS int64  `json:"duration_ms"`
	Log        string `json:"log"`
}

// REPL is the state of the interpreter that a call ran in.
type REPL struct {
	Name       string `json:"name"`
	Fresh      bool   `json:"fresh"`
	StateLost  bool   `json:"state_lost"`
	LostReason string `json:"lost_reason"`
}

// CaseResult is how one case went.
type CaseResult struct {
	Outcome
	Verdict string `json:"verdict"`
}
