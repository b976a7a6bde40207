package poller

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// quiet is how long the first renewal and each piece of the log wait, so that a short task needs no
// renewal and sends its log once.
const quiet = 100 * time.Millisecond

var (
	errCanceled = errors.New("the task was canceled")
	errStopped  = errors.New("the poller was stopped")
)

// attempt is one run of one task.
type attempt struct {
	*poller
	lease held
	log   *slog.Logger
	// leased ends when the lease is lost, and wanted also when the task is canceled.
	leased, wanted context.Context
	// suspect says that the task could not run, for a cause that may be the host's.
	suspect bool
}

// attempt takes a lease from start to report. The end of stop kills the code; that of reporting ends the rest.
func (p *poller) attempt(stop, reporting context.Context, lease *protocol.Lease) (suspect bool) {
	leased, lose := context.WithCancelCause(reporting)
	wanted, cancel := context.WithCancelCause(leased)
	a := &attempt{poller: p, lease: held{p.client, lease}, log: p.Log.With("task", lease.TaskID), leased: leased, wanted: wanted}
	var renewal sync.WaitGroup
	defer renewal.Wait()
	defer lose(nil)
	defer cancel(nil)

	if err := a.lease.start(leased); err != nil {
		a.log.Warn("task not started", "error", err)
		return false
	}
	a.log.Info("task started")
	began := time.Now()
	renewal.Go(func() { lose(a.keepLease(cancel)) })
	report := a.run(stop, lose)
	// The report ends the lease, and a renewal may hear of that first: so it is not sent under leased.
	err := context.Cause(leased)
	if err == nil {
		err = a.lease.finish(reporting, report)
	}
	if err != nil {
		a.log.Warn("task not reported", "status", report.Status, "error", err)
	} else {
		a.log.Info("task finished", "status", report.Status, "duration", time.Since(began).Round(time.Millisecond))
	}
	return a.suspect
}

// keepLease renews until the lease ends, and returns why it did. An outage does not end it: only the
// platform knows whether the task has been given up.
func (a *attempt) keepLease(cancel context.CancelCauseFunc) error {
	for pause := quiet; sleep(a.leased, pause); {
		asked := time.Now()
		canceled, err := a.lease.renew(a.leased)
		if err != nil {
			return err
		}
		if canceled {
			cancel(errCanceled)
		}
		// A platform need not hold the request.
		pause = a.lease.renewEvery() - time.Since(asked)
	}
	return nil
}

// run runs the task, sends its artifacts and its log, and returns its report.
func (a *attempt) run(stop context.Context, lose context.CancelCauseFunc) protocol.Report {
	ctx, kill := context.WithCancelCause(a.wanted)
	defer kill(nil)
	defer context.AfterFunc(stop, func() { kill(errStopped) })()

	log := newTaskLog(a.lease.MaxLogBytes)
	var shipping sync.WaitGroup
	shipping.Go(func() {
		if err := log.ship(a.leased, a.lease.appendLog); errors.Is(err, errLeaseLost) {
			lose(err)
		} else if err != nil && a.leased.Err() == nil {
			a.log.Warn("the platform refuses the log", "error", err)
		}
	})
	secrets := secretsOf(a.lease.Task.Variables)
	// Each stream has its own mask, or another's output could land in the middle of a secret.
	stdout, stderr, progress := secrets.mask(log), secrets.mask(log), secrets.mask(log)

	var report protocol.Report
	if job, upload, err := newJob(a.lease.Task, a.Config); err != nil {
		report = notRun(err)
	} else {
		job.Stdout, job.Stderr, job.Progress = stdout, stderr, progress
		report = a.runJob(ctx, job, upload)
	}

	for _, m := range []*mask{progress, stdout, stderr} {
		m.flush()
	}
	log.close()
	shipping.Wait()
	text := strings.ToValidUTF8(secrets.hide(report.Error), "\ufffd")
	report.Error = strings.ToValidUTF8(text[:min(len(text), protocol.MaxErrorBytes)], "")
	return report
}

func (a *attempt) runJob(ctx context.Context, job *runner.Job, upload bool) protocol.Report {
	// Once the code has succeeded, stopping the poller no longer costs the task its result.
	var succeeded bool
	var uploadErr error
	job.Collect = func(dir *workspace.Dir, result *runner.Result) error {
		if succeeded = result.Reason == runner.Exited && result.ExitCode == 0; succeeded && upload {
			uploadErr = a.upload(dir)
		}
		return nil
	}
	result, err := a.Run(ctx, job)
	switch cause := context.Cause(ctx); {
	case succeeded && uploadErr == nil:
		return protocol.Report{Status: protocol.Success, ExitCode: new(0)}
	case err == nil && !succeeded:
		return failure(result, job.Stderr)
	case errors.Is(cause, errCanceled):
		return protocol.Report{Status: protocol.Canceled}
	case succeeded:
		return failed(new(0), fmt.Sprintf("Artifacts were not uploaded: %v", uploadErr))
	case cause != nil:
		return protocol.Report{Status: protocol.Failed, Error: "The poller was stopped while the task was running", Interrupted: true}
	}
	if a.suspect = !errors.Is(err, runner.ErrInvalid) && !errors.Is(err, runner.ErrTooLarge); a.suspect {
		a.log.Warn("task could not run", "error", secretsOf(a.lease.Task.Variables).hide(err.Error()))
	}
	return notRun(err)
}
