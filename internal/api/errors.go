package api

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"syscall"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// statusClientGone is only ever logged. The number is nginx's.
const statusClientGone = 499

// The codes that share status 409.
const (
	codeBusy    = "busy"
	codeQuota   = "quota_exceeded"
	codeTimeout = "timeout"
)

// failure is an error in the API's form. Runbox's guide reads the code from one field, and its SDKs from the other.
type failure struct {
	status  int
	Name    string `json:"error"`
	Code    string `json:"code"`
	Message string `json:"message"`
}

func (f *failure) Error() string { return f.Message }

func refuse(status int, format string, args ...any) *failure {
	code := "bad_request"
	switch status {
	case http.StatusUnauthorized:
		code = "unauthorized"
	case http.StatusNotFound:
		code = "not_found"
	case http.StatusMethodNotAllowed:
		code = "method_not_allowed"
	case http.StatusRequestEntityTooLarge:
		code = "too_large"
	case http.StatusUnsupportedMediaType:
		code = "unsupported_media_type"
	case http.StatusInternalServerError:
		code = "internal"
	}
	return &failure{status: status, Name: code, Code: code, Message: fmt.Sprintf(format, args...)}
}

func conflict(code, message string) *failure {
	return &failure{status: http.StatusConflict, Name: code, Code: code, Message: message}
}

func badRequest(format string, args ...any) *failure {
	return refuse(http.StatusBadRequest, format, args...)
}

func tooLarge(what string, limit int64, unit, setting string) *failure {
	return refuse(http.StatusRequestEntityTooLarge, "%s is over the limit of %d %s (%s)", what, limit, unit, setting)
}

func requestTooLarge(limit int64) *failure {
	return tooLarge("the request", limit, "bytes", "max_request_bytes")
}

// bodyError blames the client for a body that could not be read.
func bodyError(err error) *failure {
	if known, ok := errors.AsType[*failure](err); ok {
		return known
	}
	if limit, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return requestTooLarge(limit.Limit)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return badRequest("the request's body stalled (client_timeout)")
	}
	return badRequest("the request's body is cut short or malformed: %.200v", err)
}

// pathError marks a missing file as the caller's concern. From anywhere else, that error is ours.
func pathError(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return refuse(http.StatusNotFound, "%v", err)
	}
	return err
}

// classify is the one place where errors become statuses.
func classify(ctx context.Context, err error) *failure {
	if known, ok := errors.AsType[*failure](err); ok {
		return known
	}
	switch {
	case errors.Is(err, echo.ErrNotFound):
		return refuse(http.StatusNotFound, "there is no such route; /openapi.json lists them")
	case errors.Is(err, echo.ErrMethodNotAllowed):
		return refuse(http.StatusMethodNotAllowed, "this route does not take that method; the Allow header lists those it does")
	case errors.Is(err, runner.ErrInvalid), errors.Is(err, workspace.ErrBadPath), errors.Is(err, workspace.ErrBadIdentity):
		return badRequest("%v", err)
	case errors.Is(err, runner.ErrNoREPL):
		return refuse(http.StatusNotFound, "%v", err)
	case errors.Is(err, runner.ErrTooLarge), errors.Is(err, workspace.ErrTooManyFiles):
		return refuse(http.StatusRequestEntityTooLarge, "%v", err)
	case errors.Is(err, runner.ErrBusy):
		return conflict(codeBusy, err.Error())
	case errors.Is(err, workspace.ErrQuota):
		return conflict(codeQuota, err.Error())
	case errors.Is(err, syscall.ENOSPC):
		return conflict(codeQuota, "the server's disk is full")
	case errors.Is(context.Cause(ctx), errShutdown):
		err = errShutdown
	case ctx.Err() != nil:
		return refuse(statusClientGone, "the client closed its connection")
	}
	return refuse(http.StatusInternalServerError, "%v", err)
}
