package api

import (
	"cmp"
	"net/http"
	"strings"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

func (s *server) execCommand(c echo.Context, ws *workspace.Workspace) error {
	var request execRequest
	return s.submit(c, ws, decoder{into: &request}, func() (*runner.Job, error) { return s.execJob(&request) })
}

func (s *server) runCode(c echo.Context, ws *workspace.Workspace) error {
	var request runRequest
	return s.submit(c, ws, decoder{into: &request, strict: true}, func() (*runner.Job, error) { return s.runJob(&request) })
}

// submit reads a request, and runs the job that build makes of it.
func (s *server) submit(c echo.Context, ws *workspace.Workspace, body decoder, build func() (*runner.Job, error)) error {
	body.files = s.attachments(ws)
	defer body.files.Discard()
	body.held = &heldBody{budget: s.bodies}
	defer body.held.release()
	if err := body.decode(c.Request()); err != nil {
		return err
	}
	job, err := build()
	if err != nil {
		return err
	}
	if job.Workspace = ws; ws != nil {
		// Not sooner, or a job that is refused would replace files, and one that waits those of the job before it.
		job.Admitted = body.files.commit
	} else if len(body.files.files) > 0 {
		job.Prepare = body.files.CopyTo
	}

	if wantsEvents(c.Request()) {
		return s.stream(c, job)
	}
	result, err := s.run(c, job)
	if err != nil {
		return err
	}
	return reply(c, result.status, result)
}

// jobReply is a result, with an error's fields beside it when its status is not 200.
type jobReply struct {
	status int
	*runner.Result
	Error string `json:"error,omitempty"`
	Code  string `json:"code,omitempty"`
}

func (s *server) run(c echo.Context, job *runner.Job) (*jobReply, error) {
	ctx, x := c.Request().Context(), exchangeOf(c)
	defer func() { s.metrics.countExec(x.failure) }()
	result, err := s.Runner.Run(ctx, job)
	if err != nil {
		x.failure = classify(ctx, err)
		return nil, x.failure
	}
	x.reason = result.Reason
	result.Files = orEmpty(result.Files)
	answer := &jobReply{status: http.StatusOK, Result: result}
	if code := conflictCode(result.Reason); code != "" && job.Command != "" {
		result.Message = cmp.Or(result.Message, code)
		x.failure = conflict(code, result.Message)
		answer.status, answer.Error, answer.Code = http.StatusConflict, code, code
	}
	if s.mergesStderr(c.Request()) {
		result.Stdout = merged(&result.Outcome)
	}
	return answer, nil
}

// conflictCode is the error that Runbox's clients expect for a command that was stopped for this reason, if any.
func conflictCode(reason runner.Reason) string {
	switch reason {
	case runner.TimedOut:
		return codeTimeout
	case runner.OutOfDisk:
		return codeQuota
	default:
		return ""
	}
}

func (s *server) mergesStderr(r *http.Request) bool {
	if s.Config.MergeStderr != "auto" {
		return s.Config.MergeStderr == "always"
	}
	product, _, versioned := strings.Cut(r.UserAgent(), "/")
	return versioned && (product == "runbox-go" || product == "runbox-node" || product == "runbox-python")
}

// merged is all that a client which reads only stdout should see.
func merged(outcome *runner.Outcome) string {
	text := appendLines(outcome.Stdout, outcome.Stderr)
	if outcome.Reason != runner.Exited && outcome.Reason != runner.Signaled {
		note := strings.Join(strings.Fields(outcome.Message), " ")
		text = appendLines(text, "sandboxd: "+string(outcome.Reason)+": "+note+"\n")
	}
	return text
}

func appendLines(text, more string) string {
	if text == "" || more == "" || strings.HasSuffix(text, "\n") {
		return text + more
	}
	return text + "\n" + more
}

func (s *server) listREPLs(c echo.Context, ws *workspace.Workspace) error {
	repls := orEmpty(s.Runner.REPLs(ws))
	for i := range repls {
		repls[i].Deps, repls[i].LastUsed = orEmpty(repls[i].Deps), repls[i].LastUsed.UTC()
	}
	return reply(c, http.StatusOK, struct {
		REPLs []runner.REPLInfo `json:"repls"`
	}{repls})
}

func (s *server) deleteREPL(c echo.Context, ws *workspace.Workspace) error {
	// Echo decodes a parameter or not, depending on how the path was spelt.
	name := strings.TrimPrefix(c.Request().URL.Path, "/v1/repls/")
	if err := s.Runner.DeleteREPL(ws, name); err != nil {
		return err
	}
	return replyDeleted(c)
}
