package poller

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/runner"
)

// newJob turns a task into a job, and says whether its artifacts are wanted.
func newJob(task protocol.Task, cfg *config.Config) (job *runner.Job, upload bool, err error) {
	env := make(map[string]string, len(task.Variables))
	for _, v := range task.Variables {
		env[v.Name] = v.Value
	}
	job = &runner.Job{
		Code:     task.Command,
		Language: strings.TrimSpace(env["CODE_LANGUAGE"]),
		DepsFile: env["CODE_DEPS_FILE"],
		Image:    strings.TrimSpace(env["CODE_IMAGE"]),
		Network:  strings.ToLower(strings.TrimSpace(env["CODE_NETWORK"])),
		Env:      env,
		Timeout:  cfg.TaskTimeout,
		// The poller has no more slots than the runner, but one may still be cleaning up.
		Queue: cfg.TaskTimeout,
	}
	if job.Language == "" && cfg.DefaultLanguage == "" {
		return nil, false, errors.New("CODE_LANGUAGE is not set, and the poller has no default_language")
	}
	if deps := env["CODE_DEPS"]; strings.TrimSpace(deps) != "" {
		job.Deps = []string{deps}
	}
	if asked := task.Timeout.Duration(); asked > 0 {
		job.Timeout = min(asked, cfg.TaskTimeout)
	}
	upload = cfg.UploadArtifacts
	if text := strings.TrimSpace(env["CODE_UPLOAD_ARTIFACTS"]); text != "" {
		if upload, err = config.ParseBool(text); err != nil {
			return nil, false, fmt.Errorf("CODE_UPLOAD_ARTIFACTS is %.40q: %w", text, err)
		}
	}
	return job, upload, nil
}

func failed(exitCode *int, text string) protocol.Report {
	return protocol.Report{Status: protocol.Failed, ExitCode: exitCode, Error: text}
}

func notRun(cause error) protocol.Report {
	return failed(nil, "Code did not run: "+cause.Error())
}

// failure words a result that is no success. Platforms match the text for an exit code, so what else the
// runner has to say of one goes to the log.
func failure(result *runner.Result, log io.Writer) protocol.Report {
	code := &result.ExitCode
	switch result.Reason {
	case runner.Exited, runner.Signaled, runner.CompileFailed:
		if result.Message != "" {
			fmt.Fprintln(log, "sandboxd:", result.Message)
		}
		return failed(code, fmt.Sprintf("Code failed with exit code %d", result.ExitCode))
	case runner.InstallFailed:
		return failed(nil, result.Message)
	case runner.TimedOut:
		return failed(code, "Code timed out: "+result.Message)
	default:
		return failed(code, "Code was stopped: "+result.Message)
	}
}
