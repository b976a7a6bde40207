package api

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/runner"
)

// exchange is what the log says of a request. It holds no key, identity, path, code or output.
type exchange struct {
	id        string
	start     time.Time
	workspace string
	reason    runner.Reason
	failure   *failure
}

const exchangeKey = "exchange"

func exchangeOf(c echo.Context) *exchange { return c.Get(exchangeKey).(*exchange) }

// observe surrounds every request: it sets the common headers, answers any error, and logs and counts the outcome.
func (s *server) observe(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		if !s.requests.TryRLock() {
			panic(http.ErrAbortHandler)
		}
		defer s.requests.RUnlock()
		r := c.Request()
		x := &exchange{id: requestID(r.Header.Get(echo.HeaderXRequestID)), start: time.Now()}
		c.Set(exchangeKey, x)
		x.setHeaders(c.Response().Header())
		var body *pacedBody
		if r.ContentLength != 0 {
			// A copy, as net/http goes by the type of the original's body when it finishes the request.
			body, r = s.paceBody(r), r.WithContext(r.Context())
			r.Body = body
			c.SetRequest(r)
		}

		err := s.shielded(next, c)
		if err == nil {
			s.record(c, x)
			return nil
		}
		x.failure = classify(r.Context(), err)
		if c.Response().Committed {
			s.record(c, x)
			// Only a broken connection tells the client that what it has is not the whole reply.
			panic(http.ErrAbortHandler)
		}
		unfinished := body.unfinished(r)
		x.answerFailure(c, unfinished)
		s.record(c, x)
		if unfinished {
			body.discard()
		}
		return nil
	}
}

func (x *exchange) setHeaders(header http.Header) {
	header["X-Request-Id"] = []string{x.id}
	header["X-Content-Type-Options"] = []string{"nosniff"}
	header["Cache-Control"] = []string{"no-store"}
}

func (x *exchange) answerFailure(c echo.Context, closing bool) {
	header := c.Response().Header()
	x.setHeaders(header) // http.ServeContent drops Cache-Control when it fails
	header.Del(echo.HeaderContentDisposition)
	if closing {
		header.Set(echo.HeaderConnection, "close")
	}
	if x.failure.Code == codeBusy {
		header.Set(echo.HeaderRetryAfter, "1")
	}
	if x.failure.status == http.StatusUnauthorized {
		header.Set(echo.HeaderWWWAuthenticate, "Bearer")
	}
	_ = reply(c, x.failure.status, x.failure) // there is nobody left to tell
}

// shielded turns a panic into an error.
func (s *server) shielded(handler echo.HandlerFunc, c echo.Context) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			s.Log.Error("panic", "id", exchangeOf(c).id, "stack", string(debug.Stack()))
			err = fmt.Errorf("panic: %v", cause)
		}
	}()
	return handler(c)
}

// requestID keeps a client's or a proxy's own id, if it is safe to repeat in a header and a log.
func requestID(given string) string {
	const allowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-"
	if given != "" && len(given) <= 128 && strings.Trim(given, allowed) == "" {
		return given
	}
	return strconv.FormatUint(rand.Uint64()|1<<63, 16)
}

func (s *server) record(c echo.Context, x *exchange) {
	status := c.Response().Status
	s.metrics.countRequest(status)
	level := slog.LevelInfo
	if isProbe(c) {
		level = slog.LevelDebug
	}
	attrs := append(make([]slog.Attr, 0, 10),
		slog.String("id", x.id), slog.String("method", c.Request().Method), slog.String("route", c.Path()),
		slog.Int("status", status), slog.Int64("bytes", c.Response().Size),
		slog.Int64("duration_ms", time.Since(x.start).Milliseconds()))
	if x.workspace != "" {
		attrs = append(attrs, slog.String("workspace", x.workspace[:12]))
	}
	if x.reason != "" {
		attrs = append(attrs, slog.String("reason", string(x.reason)))
	}
	if x.failure != nil {
		attrs = append(attrs, slog.String("code", x.failure.Code))
		// Other messages quote what the caller sent.
		if x.failure.status == http.StatusInternalServerError {
			level, attrs = slog.LevelError, append(attrs, slog.String("error", x.failure.Message))
		}
	}
	s.Log.LogAttrs(c.Request().Context(), level, "request", attrs...)
}
