package api

import (
	"encoding/json"
	"strings"
	"time"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/runner"
)

// queueWait is how long /v1/run waits for a slot. /v1/exec does not wait, as Runbox's does not.
const queueWait = 30 * time.Second

// commonFields are those of both /v1/exec and /v1/run.
type commonFields struct {
	TimeoutSeconds float64           `json:"timeout_seconds"`
	Stdin          string            `json:"stdin"`
	Env            map[string]string `json:"env"`
	Deps           depsField         `json:"deps"`
}

type execRequest struct {
	commonFields
	Command string `json:"command"`
}

type runRequest struct {
	commonFields
	Language   string          `json:"language"`
	Code       string          `json:"code"`
	Sources    []runner.Source `json:"sources"`
	DepsFile   string          `json:"deps_file"`
	Image      string          `json:"image"`
	Network    string          `json:"network"`
	Args       []string        `json:"args"`
	CPUSeconds float64         `json:"cpu_seconds"`
	Memory     memoryField     `json:"memory"`
	PidsLimit  int             `json:"pids_limit"`
	REPL       string          `json:"repl"`
	Cases      []runner.Case   `json:"cases"`
	Exact      bool            `json:"exact"`
}

func (s *server) commonJob(fields *commonFields) *runner.Job {
	job := &runner.Job{Env: fields.Env, Deps: fields.Deps, Timeout: s.timeout(fields.TimeoutSeconds)}
	if fields.Stdin != "" {
		job.Stdin = strings.NewReader(fields.Stdin)
	}
	return job
}

// timeout is the default for a number that is not positive, and never above the maximum.
func (s *server) timeout(seconds float64) time.Duration {
	if seconds <= 0 {
		return min(s.Config.DefaultTimeout, s.Config.MaxTimeout)
	}
	return duration(min(seconds, s.Config.MaxTimeout.Seconds()))
}

// duration never rounds a limit down to zero, which would mean none.
func duration(seconds float64) time.Duration {
	if seconds == 0 {
		return 0
	}
	return max(time.Duration(seconds*float64(time.Second)), time.Millisecond)
}

func (s *server) execJob(request *execRequest) (*runner.Job, error) {
	if strings.TrimSpace(request.Command) == "" {
		return nil, badRequest("command is required")
	}
	if int64(len(request.Command)) > s.Config.MaxCommandBytes {
		return nil, tooLarge("the command", s.Config.MaxCommandBytes, "bytes", "max_command_bytes")
	}
	job := s.commonJob(&request.commonFields)
	job.Command = request.Command
	return job, nil
}

func (s *server) runJob(request *runRequest) (*runner.Job, error) {
	if request.Code == "" {
		return nil, badRequest("code is required")
	}
	if request.Cases != nil && len(request.Cases) == 0 {
		return nil, badRequest("cases is empty: give at least one, or leave the field out")
	}
	maxSeconds := s.Config.MaxTimeout.Seconds()
	if err := checkRange("timeout_seconds", request.TimeoutSeconds, maxSeconds); err != nil {
		return nil, err
	}
	if err := checkRange("cpu_seconds", request.CPUSeconds, maxSeconds*max(1, s.Config.CPUs)); err != nil {
		return nil, err
	}
	job := s.commonJob(&request.commonFields)
	job.Language, job.Code, job.Sources, job.Args = request.Language, request.Code, request.Sources, request.Args
	job.DepsFile, job.Image, job.Network = request.DepsFile, request.Image, request.Network
	job.CPUTime, job.Memory, job.Pids = duration(request.CPUSeconds), int64(request.Memory), request.PidsLimit
	job.REPL, job.Cases, job.Exact = request.REPL, request.Cases, request.Exact
	job.Queue = queueWait
	return job, nil
}

func checkRange(field string, value, limit float64) error {
	if value < 0 || value > limit {
		return badRequest("%s is %g, but must be above 0 and at most %g (max_timeout)", field, value, limit)
	}
	return nil
}

// depsField is a list of packages, or one text that holds them all.
type depsField []string

func (d *depsField) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) == nil {
		if text != "" {
			*d = depsField{text}
		}
		return nil
	}
	if json.Unmarshal(data, (*[]string)(d)) != nil {
		return badRequest("deps must be a string or a list of strings")
	}
	return nil
}

func (d *depsField) setText(text string) error {
	if strings.HasPrefix(strings.TrimSpace(text), "[") {
		return decoder{}.unmarshal([]byte(text), d, "deps")
	}
	*d = depsField{text}
	return nil
}

// memoryField is a number of bytes, or a size as Docker spells it.
type memoryField int64

func (m *memoryField) UnmarshalJSON(data []byte) error {
	var text string
	if json.Unmarshal(data, &text) != nil {
		text = string(data)
	}
	return m.setText(text)
}

func (m *memoryField) setText(text string) error {
	if text = strings.TrimSpace(text); text == "" || text == "0" {
		return nil
	}
	bytes, err := config.ParseMemory(text)
	if err != nil {
		return badRequest("memory: %.200v", err)
	}
	*m = memoryField(bytes)
	return nil
}
