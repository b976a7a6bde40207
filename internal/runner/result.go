package runner

import "time"

// Reason says why a job ended.
type Reason string

// The reasons.
const (
	Exited        Reason = "exited"
	Signaled      Reason = "signal"
	OutOfMemory   Reason = "memory"
	TimedOut      Reason = "timeout"
	OutOfCPUTime  Reason = "cpu_time"
	OutOfPids     Reason = "pids"
	OutOfDisk     Reason = "disk"
	SandboxDied   Reason = "sandbox_died"
	InstallFailed Reason = "install_failed"
	CompileFailed Reason = "compile_failed"
)

// Outcome is how one run of a program went. Its JSON form is the API's.
type Outcome struct {
	ExitCode int    `json:"exit_code"`
	Reason   Reason `json:"reason"`
	// Message names the limit or the failure, when the reason is not the program's own end.
	Message         string `json:"message,omitempty"`
	Stdout          string `json:"stdout"`
	Stderr          string `json:"stderr"`
	StdoutTruncated bool   `json:"stdout_truncated"`
	StderrTruncated bool   `json:"stderr_truncated"`
	DurationMS      int64  `json:"duration_ms"`
	CPUMS           int64  `json:"cpu_ms"`
	MemoryPeakBytes int64  `json:"memory_peak_bytes"`
}

// Result is how a job went.
type Result struct {
	Outcome
	Files          []File       `json:"files"`
	FilesTruncated bool         `json:"files_truncated"`
	Install        *Install     `json:"install,omitempty"`
	REPL           *REPLState   `json:"repl,omitempty"`
	Cases          []CaseResult `json:"cases,omitempty"`
}

// File is one that the job made or changed. Content is set for one-offs only.
type File struct {
	Name    string `json:"name"`
	Path    string `json:"path"`
	Size    int64  `json:"size"`
	Content []byte `json:"content,omitzero"`
}

// Install is how the job got its dependencies.
type Install struct {
	Cached     bool   `json:"cached"`
	DurationMS int64  `json:"duration_ms"`
	Log        string `json:"log"`
}

// REPLState tells a caller whether its variables are still there.
type REPLState struct {
	Name string `json:"name"`
	// Fresh means that this call ran in a new interpreter.
	Fresh bool `json:"fresh"`
	// StateLost means that an interpreter ended, before this call or during it, and LostReason says why.
	StateLost  bool   `json:"state_lost"`
	LostReason string `json:"lost_reason,omitempty"`
}

// REPLInfo describes a live REPL.
type REPLInfo struct {
	Name     string    `json:"name"`
	Language string    `json:"language"`
	Deps     []string  `json:"deps"`
	LastUsed time.Time `json:"last_used"`
}

// Verdict judges one case.
type Verdict string

// The verdicts.
const (
	Accepted     Verdict = "accepted"
	WrongAnswer  Verdict = "wrong_answer"
	Completed    Verdict = "completed" // exit code 0, and nothing to compare with
	RuntimeError Verdict = "runtime_error"
	TimeLimit    Verdict = "time_limit"
	MemoryLimit  Verdict = "memory_limit"
	OtherLimit   Verdict = "other_limit"
	Skipped      Verdict = "skipped" // the job as a whole ran out of time first
)

// CaseResult is how one case went.
type CaseResult struct {
	Outcome
	Verdict Verdict `json:"verdict"`
}
