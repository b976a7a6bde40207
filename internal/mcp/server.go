// Package mcp offers the runner and one workspace to a model, as Model Context Protocol tools.
//
// The transport decides the workspace, and the operator the image and the network: no tool has an argument for them.
package mcp

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"reflect"

	"github.com/google/jsonschema-go/jsonschema"
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/version"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// Server serves the tools over either transport.
type Server struct {
	config  *config.Config
	runner  *runner.Runner
	sdk     *sdk.Server
	handler http.Handler
}

// New returns a server whose tools run jobs on r.
func New(cfg *config.Config, r *runner.Runner) *Server {
	s := &Server{config: cfg, runner: r}
	s.sdk = sdk.NewServer(&sdk.Implementation{Name: "sandboxd", Version: version.Version}, &sdk.ServerOptions{
		Instructions: s.instructions(),
		Capabilities: &sdk.ServerCapabilities{Tools: &sdk.ToolCapabilities{}},
	})
	s.addRunTools()
	s.addFileTools()
	s.handler = sdk.NewStreamableHTTPHandler(func(*http.Request) *sdk.Server { return s.sdk }, &sdk.StreamableHTTPOptions{
		// With no sessions there is none to steal: each request names its identity, and all state is the workspace's.
		Stateless:           true,
		MaxRequestBodyBytes: s.maxMessageBytes(),
		// A page that rebinds its name to loopback has no key. The check would only break a local reverse proxy.
		DisableLocalhostProtection: !cfg.AllowAnonymous,
	})
	return s
}

// maxMessageBytes has room for the largest upload in any encoding that is likely, so that the tool can name its limit.
func (s *Server) maxMessageBytes() int64 {
	return min(2*s.config.MaxUploadBytes+1<<20, s.config.MaxRequestBytes)
}

// caller is what a transport tells the tools. The SDK passes a context's values on, but not its end.
type caller struct {
	// gone ends when nobody waits for replies any more.
	gone context.Context
	// workspace returns the caller's workspace, and what releases it.
	workspace func() (*workspace.Workspace, func(), error)
}

type callerKey struct{}

// ServeWorkspace answers one streamable HTTP request, whose key and identity were checked.
func (s *Server) ServeWorkspace(w http.ResponseWriter, r *http.Request, ws *workspace.Workspace) {
	c := caller{gone: r.Context(), workspace: func() (*workspace.Workspace, func(), error) { return ws, func() {}, nil }}
	s.handler.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), callerKey{}, c)))
}

// ServeStdio serves one client on stdin and stdout, until it closes stdin or ctx ends.
func (s *Server) ServeStdio(ctx context.Context, workspaces *workspace.Store, identity workspace.Identity) error {
	// Each call gets the workspace anew, since another process may have deleted it in between.
	c := caller{gone: ctx, workspace: func() (*workspace.Workspace, func(), error) {
		ws, err := workspaces.Get(identity)
		if err != nil {
			return nil, nil, err
		}
		return ws, ws.Release, nil
	}}
	err := s.sdk.Run(context.WithValue(ctx, callerKey{}, c), &sdk.StdioTransport{MaxLineLength: int(s.maxMessageBytes())})
	if err == nil || errors.Is(err, context.Canceled) {
		return nil
	}
	return fmt.Errorf("talk to the MCP client on stdin and stdout: %w", err)
}

// call is one use of a tool.
type call struct {
	request   *sdk.CallToolRequest
	workspace *workspace.Workspace
}

// addTool registers a tool whose arguments, and so its schema, are In. An error is shown to the model.
func addTool[In any](s *Server, tool *sdk.Tool, do func(context.Context, call, In) (*sdk.CallToolResult, error)) {
	// The SDK would give a list the type ["null", "array"], which some models' APIs refuse.
	plainList := &jsonschema.Schema{Type: "array", Items: &jsonschema.Schema{Type: "string"}}
	schema, err := jsonschema.For[In](&jsonschema.ForOptions{TypeSchemas: map[reflect.Type]*jsonschema.Schema{reflect.TypeFor[[]string](): plainList}})
	if err != nil {
		panic(err) // as sdk.AddTool does: In is wrong
	}
	tool.InputSchema = schema
	sdk.AddTool(s.sdk, tool, func(ctx context.Context, request *sdk.CallToolRequest, in In) (*sdk.CallToolResult, any, error) {
		c := ctx.Value(callerKey{}).(caller)
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(c.gone, cancel)()
		ws, release, err := c.workspace()
		if err != nil {
			return nil, nil, err
		}
		defer release()
		result, err := do(ctx, call{request, ws}, in)
		return result, nil, err
	})
}

func textResult(text string) *sdk.CallToolResult {
	return &sdk.CallToolResult{Content: []sdk.Content{&sdk.TextContent{Text: text}}}
}
