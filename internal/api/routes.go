package api

import (
	_ "embed"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strconv"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

//go:embed openapi.json
var openAPI []byte

const jsonType = "application/json"

func (s *server) routes() http.Handler {
	e := echo.New()
	e.Use(s.observe, s.admit)
	// The middleware has answered every error already.
	e.HTTPErrorHandler = func(error, echo.Context) {}
	getOrHead := []string{http.MethodGet, http.MethodHead}

	e.Match(getOrHead, healthRoute, s.health)
	e.Match(getOrHead, readyRoute, s.ready)
	e.GET("/metrics", echo.WrapHandler(s.metrics.handler()))
	e.GET("/openapi.json", func(c echo.Context) error { return send(c, http.StatusOK, openAPI) })
	e.GET("/v1/capabilities", s.capabilities)

	e.POST("/v1/exec", s.identified(s.execCommand))
	e.POST("/v1/run", s.maybeIdentified(s.runCode))
	e.GET("/v1/repls", s.identified(s.listREPLs))
	e.DELETE("/v1/repls/:name", s.identified(s.deleteREPL))

	e.POST("/v1/files", s.identified(s.uploadFile))
	e.POST("/v1/files/batch", s.identified(s.uploadBatch))
	e.Match(getOrHead, "/v1/path", s.identified(s.download))
	e.DELETE("/v1/path", s.identified(deletePath))
	e.GET("/v1/list", s.identified(list))
	e.GET("/v1/archive", s.identified(s.archive))
	e.DELETE("/v1/workspace", s.deleteWorkspace)

	if s.MCP != nil {
		e.Any("/mcp", s.identified(func(c echo.Context, ws *workspace.Workspace) error {
			held := heldBody{budget: s.bodies}
			defer held.release()
			c.Request().Body = io.NopCloser(held.reader(c.Request().Body))
			s.MCP(c.Response(), c.Request(), ws)
			return nil
		}))
	}
	return e
}

// The routes that need no key.
const (
	healthRoute = "/health"
	readyRoute  = "/ready"
)

func isProbe(c echo.Context) bool { return c.Path() == healthRoute || c.Path() == readyRoute }

// admit refuses what can be refused from the headers alone.
func (s *server) admit(next echo.HandlerFunc) echo.HandlerFunc {
	return func(c echo.Context) error {
		r := c.Request()
		if !isProbe(c) {
			if err := s.key.check(r); err != nil {
				return err
			}
		}
		if r.ContentLength > s.Config.MaxRequestBytes {
			return requestTooLarge(s.Config.MaxRequestBytes)
		}
		return next(c)
	}
}

type workspaceHandler func(echo.Context, *workspace.Workspace) error

// identified gives a handler the caller's workspace, and holds it until the handler returns.
func (s *server) identified(handler workspaceHandler) echo.HandlerFunc {
	return func(c echo.Context) error {
		id, err := identityOf(c.Request().Header)
		if err != nil {
			return err
		}
		ws, err := s.Workspaces.Get(id)
		if err != nil {
			return err
		}
		defer ws.Release()
		exchangeOf(c).workspace = ws.Key
		return handler(c, ws)
	}
}

// maybeIdentified gives a handler nil for a caller who names no identity.
func (s *server) maybeIdentified(handler workspaceHandler) echo.HandlerFunc {
	identified := s.identified(handler)
	return func(c echo.Context) error {
		if err := identified(c); !errors.Is(err, errNoIdentity) {
			return err
		}
		return handler(c, nil)
	}
}

// lineUser takes one line of JSON, with its newline. The bytes are the encoder's, so a long reply is not copied.
type lineUser func(line []byte) error

func (use lineUser) Write(line []byte) (int, error) { return len(line), use(line) }

func encode(value any, use lineUser) error {
	encoder := json.NewEncoder(use) // it writes each value in one piece
	encoder.SetEscapeHTML(false)
	return encoder.Encode(value)
}

func reply(c echo.Context, status int, value any) error {
	return encode(value, func(body []byte) error { return send(c, status, body) })
}

// send flushes, so that the client waits for neither the log nor the clean-up.
func send(c echo.Context, status int, body []byte) error {
	c.Response().Header().Set(echo.HeaderContentLength, strconv.Itoa(len(body)))
	if err := c.Blob(status, jsonType, body); err != nil {
		return err
	}
	c.Response().Flush()
	return nil
}
