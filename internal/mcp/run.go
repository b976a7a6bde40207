package mcp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/runner"
)

// queueTime is how long a call waits for a free slot. A model has nothing better to do than wait.
const queueTime = 30 * time.Second

type jobArgs struct {
	Deps           []string `json:"deps,omitempty" jsonschema:"Packages to have installed, such as pandas or zod@3. Cached after the first time."`
	Stdin          string   `json:"stdin,omitempty" jsonschema:"Text for standard input."`
	TimeoutSeconds float64  `json:"timeout_seconds,omitempty" jsonschema:"The time limit, which does not count installing."`
}

type runCodeArgs struct {
	Code     string `json:"code" jsonschema:"The source code."`
	Language string `json:"language,omitempty" jsonschema:"One of the languages that the tool's description lists."`
	REPL     string `json:"repl,omitempty" jsonschema:"Any name, such as main. Calls with the same name share one live Python or Node interpreter."`
	jobArgs
}

type runCommandArgs struct {
	Command string `json:"command" jsonschema:"A command line for /bin/sh."`
	jobArgs
}

func (s *Server) instructions() string {
	network := "Code has no network access: name the packages that it needs in deps, and do not call pip or npm."
	if s.config.Network != "none" {
		network = "Code can reach the internet. Name the packages that it needs in deps, which is faster than calling pip or npm."
	}
	return "Runs code in an isolated Linux sandbox. All tools share one workspace, the working directory /workspace, " +
		"whose files last between calls. Files saved under out/ are listed in the reply, and images among them are shown. " + network
}

func (s *Server) defaultLanguage() string { return cmp.Or(s.config.DefaultLanguage, "python") }

func (s *Server) addRunTools() {
	limits := fmt.Sprintf(" The time limit is %g seconds unless timeout_seconds raises it, up to %g.",
		s.timeout(0).Seconds(), s.config.MaxTimeout.Seconds())
	annotations := &sdk.ToolAnnotations{OpenWorldHint: new(s.config.Network != "none")}
	addTool(s, &sdk.Tool{
		Name: "run_code", Title: "Run code", Annotations: annotations,
		Description: fmt.Sprintf("Run a program and return its output. Languages: %s; the default is %s. ",
			strings.Join(s.runner.Languages().Names(), ", "), s.defaultLanguage()) +
			"Give repl a name to work step by step in Python or Node: variables, imports and deps then stay for the next call " +
			"with that name, and the last expression's value is printed. Without repl, each call starts afresh. " +
			"plt.show() returns the chart as an image. " + s.instructions() + limits,
	}, s.runCode)
	addTool(s, &sdk.Tool{
		Name: "run_command", Title: "Run a shell command", Annotations: annotations,
		Description: "Run a shell command in /workspace and return its output. Only files last: processes end with the command. " +
			"deps are pip packages, and their commands are on PATH. It does not disturb a REPL." + limits,
	}, s.runCommand)
}

func (s *Server) runCode(ctx context.Context, c call, in runCodeArgs) (*sdk.CallToolResult, error) {
	job := &runner.Job{Language: in.Language, Code: in.Code, REPL: in.REPL, Plots: true}
	if job.Language == "" {
		job.Language = s.languageOfREPL(c, in.REPL)
	}
	return s.run(ctx, c, job, in.jobArgs)
}

// languageOfREPL lets a model name a REPL's language only once.
func (s *Server) languageOfREPL(c call, name string) string {
	for _, repl := range s.runner.REPLs(c.workspace) {
		if repl.Name == name {
			return repl.Language
		}
	}
	return s.defaultLanguage()
}

func (s *Server) runCommand(ctx context.Context, c call, in runCommandArgs) (*sdk.CallToolResult, error) {
	if strings.TrimSpace(in.Command) == "" {
		return nil, errors.New("command is empty")
	}
	if int64(len(in.Command)) > s.config.MaxCommandBytes {
		return nil, fmt.Errorf("command is longer than %d bytes: put it in a file with write_file", s.config.MaxCommandBytes)
	}
	return s.run(ctx, c, &runner.Job{Command: in.Command, Plots: true}, in.jobArgs)
}

func (s *Server) run(ctx context.Context, c call, job *runner.Job, in jobArgs) (*sdk.CallToolResult, error) {
	job.Workspace, job.Deps, job.Timeout, job.Queue = c.workspace, in.Deps, s.timeout(in.TimeoutSeconds), queueTime
	if in.Stdin != "" {
		job.Stdin = strings.NewReader(in.Stdin)
	}
	defer keepWaiting(ctx, c.request)()
	result, err := s.runner.Run(ctx, job)
	if err != nil {
		return nil, err
	}
	return &sdk.CallToolResult{
		Content: append([]sdk.Content{&sdk.TextContent{Text: describe(result)}}, attach(c.workspace.Home, result.Files)...),
		IsError: result.Reason != runner.Exited || result.ExitCode != 0,
	}, nil
}

func (s *Server) timeout(seconds float64) time.Duration {
	if seconds <= 0 {
		seconds = s.config.DefaultTimeout.Seconds()
	}
	return max(time.Millisecond, time.Duration(min(seconds, s.config.MaxTimeout.Seconds())*float64(time.Second)))
}

const heartbeat = 2 * time.Second

// keepWaiting sends progress until stop is called, if the client asked for it.
// Clients give up on a silent call after about a minute, which a first pull or install can outlast.
func keepWaiting(ctx context.Context, request *sdk.CallToolRequest) (stop func()) {
	token := request.Params.GetProgressToken()
	if token == nil {
		return func() {}
	}
	ctx, cancel := context.WithCancel(ctx)
	var beating sync.WaitGroup
	beating.Go(func() {
		for start := time.Now(); ; {
			select {
			case <-ctx.Done():
				return
			case <-time.After(heartbeat):
			}
			progress := &sdk.ProgressNotificationParams{ProgressToken: token, Progress: time.Since(start).Seconds(), Message: "still working"}
			if request.Session.NotifyProgress(ctx, progress) != nil {
				return
			}
		}
	})
	return func() { cancel(); beating.Wait() }
}
