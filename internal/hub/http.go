package hub

import (
	"bytes"
	"crypto/sha256"
	"crypto/subtle"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/labstack/echo/v4"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

const (
	maxWait = 5 * time.Minute
	// maxCallBytes bounds every JSON body but a submission.
	maxCallBytes = 64 << 10
)

var (
	errNoTask    = refuse(http.StatusNotFound, "no such task: it may be past the hub's retention")
	errLeaseLost = refuse(http.StatusGone, "this lease does not hold a task")
)

// Handler returns the hub's routes, as protocol.OpenAPI describes them.
func (h *Hub) Handler() http.Handler {
	e := echo.New()
	e.HTTPErrorHandler = h.writeError
	e.Use(func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			c.Response().Header().Set(echo.HeaderXContentTypeOptions, "nosniff")
			c.Response().Header().Set(echo.HeaderCacheControl, "no-store")
			return next(c)
		}
	})

	e.GET("/health", h.health)
	e.GET("/openapi.yaml", func(c echo.Context) error { return c.Blob(http.StatusOK, "application/yaml", protocol.OpenAPI) })
	e.GET("/v1/protocol", func(c echo.Context) error {
		return c.JSON(http.StatusOK, protocol.Hello{Protocol: protocol.Name, Version: protocol.Version})
	})

	submitter := bearer(h.opts.APIKey, "SANDBOXHUB_API_KEY")
	e.GET("/metrics", echo.WrapHandler(h.metricsHandler()), submitter)
	e.POST("/v1/tasks", h.submit, submitter)
	e.GET("/v1/tasks", h.listTasks, submitter)
	e.GET("/v1/tasks/:id", h.getTask, submitter)
	e.GET("/v1/tasks/:id/log", h.getLog, submitter)
	e.POST("/v1/tasks/:id/cancel", h.cancel, submitter)
	e.GET("/v1/artifacts/:id", h.getArtifact, submitter)
	e.GET("/v1/pollers", h.listPollers, submitter)

	poller := bearer(h.opts.RunnerToken, "SANDBOXHUB_RUNNER_TOKEN")
	e.PUT("/v1/pollers/:id", h.announce, poller)
	e.POST("/v1/leases", h.claim, poller)
	e.POST("/v1/leases/:lease/start", h.start, poller)
	e.POST("/v1/leases/:lease/renew", h.renew, poller)
	e.PUT("/v1/leases/:lease/log", h.appendLog, poller)
	e.PUT("/v1/leases/:lease/artifact", h.putArtifact, poller)
	e.POST("/v1/leases/:lease/finish", h.finish, poller)
	return promhttp.InstrumentHandlerCounter(h.metrics.requests, e)
}

func (h *Hub) health(c echo.Context) error {
	if err := h.probe(c.Request().Context()); err != nil {
		return err
	}
	return c.JSON(http.StatusOK, protocol.Health{Status: "healthy", Version: h.opts.Version})
}

func bearer(secret, name string) echo.MiddlewareFunc {
	want := sha256.Sum256([]byte(secret))
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c echo.Context) error {
			scheme, token, _ := strings.Cut(c.Request().Header.Get(echo.HeaderAuthorization), " ")
			got := sha256.Sum256([]byte(strings.TrimSpace(token)))
			if subtle.ConstantTimeCompare(got[:], want[:]) != 1 || !strings.EqualFold(scheme, "Bearer") {
				c.Response().Header().Set(echo.HeaderWWWAuthenticate, "Bearer")
				return refuse(http.StatusUnauthorized, "this route needs the hub's %s as a bearer token", name)
			}
			return next(c)
		}
	}
}

func refuse(status int, format string, args ...any) error {
	return echo.NewHTTPError(status, fmt.Sprintf(format, args...))
}

func badRequest(err error) error {
	return refuse(http.StatusBadRequest, "%v", err)
}

var errorCodes = map[int]string{
	http.StatusBadRequest:            "bad_request",
	http.StatusUnauthorized:          "unauthorized",
	http.StatusNotFound:              "not_found",
	http.StatusMethodNotAllowed:      "method_not_allowed",
	http.StatusConflict:              "conflict",
	http.StatusGone:                  "lease_lost",
	http.StatusRequestEntityTooLarge: "too_large",
	http.StatusTooManyRequests:       "queue_full",
	http.StatusServiceUnavailable:    "unavailable",
}

// writeError turns errors into HTTP. Whatever is not a refusal came from the store, and is worth another try.
func (h *Hub) writeError(err error, c echo.Context) {
	var refusal *echo.HTTPError
	if !errors.As(err, &refusal) {
		refusal = echo.NewHTTPError(http.StatusServiceUnavailable, "the hub's store failed: "+err.Error())
		if c.Request().Context().Err() == nil {
			h.opts.Log.Warn("request failed", "route", c.Path(), "error", err)
		}
	}
	if c.Response().Committed {
		panic(http.ErrAbortHandler) // so that half a body does not pass for a whole one
	}
	if refusal.Code == http.StatusServiceUnavailable || refusal.Code == http.StatusTooManyRequests {
		c.Response().Header().Set(echo.HeaderRetryAfter, "1")
	}
	c.Response().Header().Del(echo.HeaderContentType)
	c.Response().Header().Del(echo.HeaderContentLength)
	// If this fails the client has gone.
	_ = c.JSON(refusal.Code, protocol.Error{Code: errorCodes[refusal.Code], Message: fmt.Sprint(refusal.Message)})
}

func limitBody(c echo.Context, limit int64) (io.Reader, error) {
	if c.Request().ContentLength > limit {
		return nil, badBody(&http.MaxBytesError{Limit: limit})
	}
	return http.MaxBytesReader(c.Response().Writer, c.Request().Body, limit), nil
}

func readBody(c echo.Context, limit int64) ([]byte, error) {
	body, err := limitBody(c, limit)
	if err != nil {
		return nil, err
	}
	data, err := io.ReadAll(body)
	if err != nil {
		return nil, badBody(err)
	}
	return data, nil
}

func badBody(err error) error {
	if tooLarge := new(http.MaxBytesError); errors.As(err, &tooLarge) {
		return refuse(http.StatusRequestEntityTooLarge, "the body is over the limit of %d bytes", tooLarge.Limit)
	}
	return refuse(http.StatusBadRequest, "read the body: %v", err)
}

// readJSON decodes the body into v. Submitters are held to known fields, since a misspelt `secret` would
// leak one; pollers are not, so that a newer one can say more.
func readJSON(c echo.Context, v any, limit int64, strict bool) error {
	data, err := readBody(c, limit)
	if err != nil {
		return err
	}
	if !utf8.Valid(data) {
		return refuse(http.StatusBadRequest, "the body must be JSON in UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(bytes.TrimPrefix(data, []byte("\ufeff"))))
	if strict {
		decoder.DisallowUnknownFields()
	}
	err = decoder.Decode(v)
	var mismatch *json.UnmarshalTypeError
	switch {
	case errors.As(err, &mismatch) && mismatch.Field != "":
		return refuse(http.StatusBadRequest, "%s cannot be a JSON %s: /openapi.yaml gives its type", strings.TrimPrefix(mismatch.Field, "Task."), mismatch.Value)
	case err != nil:
		return refuse(http.StatusBadRequest, "the body must be a JSON object with this route's fields: %.200v", err)
	case decoder.More():
		return refuse(http.StatusBadRequest, "the body must be a single JSON object")
	}
	return nil
}

// wholeParam returns a query parameter that counts something, or otherwise if it is absent.
func wholeParam(c echo.Context, name string, otherwise int64) (int64, error) {
	text := c.QueryParam(name)
	if text == "" {
		return otherwise, nil
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 {
		return 0, refuse(http.StatusBadRequest, "%s must be a whole number, not %.40q", name, text)
	}
	return n, nil
}

// validName reports whether a caller's text is safe as one word of a subject.
func validName(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-"
	return name != "" && len(name) <= 64 && strings.Trim(name, allowed) == ""
}
