// Package mcp_test drives `sandboxd mcp` and /mcp with real MCP clients.
package mcp_test

import (
	"net/http"
	"os"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

type args map[string]any

type client struct {
	*sdk.ClientSession
	t *testing.T
}

func connect(t *testing.T, transport sdk.Transport) client {
	t.Helper()
	return connectWith(t, transport, nil)
}

func connectWith(t *testing.T, transport sdk.Transport, options *sdk.ClientOptions) client {
	t.Helper()
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test", Version: "1"}, options).Connect(t.Context(), transport, nil)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = session.Close() }) // the test's end has killed the server
	return client{session, t}
}

func overStdio(t *testing.T, env *sandboxtest.Env, flags ...string) client {
	t.Helper()
	cmd := env.Command(append([]string{"mcp"}, flags...)...)
	cmd.Stderr = os.Stderr
	return connect(t, &sdk.CommandTransport{Command: cmd, TerminateDuration: sandboxtest.Patience})
}

type asIdentity string

func (identity asIdentity) RoundTrip(r *http.Request) (*http.Response, error) {
	r = r.Clone(r.Context())
	r.Header.Set("Authorization", "Bearer "+sandboxtest.Key)
	r.Header.Set("X-Runbox-Identity", string(identity))
	return http.DefaultTransport.RoundTrip(r)
}

func overHTTP(t *testing.T, srv *sandboxtest.Server, identity string) client {
	t.Helper()
	return connect(t, httpTransport(srv, identity))
}

func httpTransport(srv *sandboxtest.Server, identity string) sdk.Transport {
	return &sdk.StreamableClientTransport{Endpoint: srv.URL + "/mcp", HTTPClient: &http.Client{Transport: asIdentity(identity)}}
}

func (c client) call(tool string, a args) *sdk.CallToolResult {
	c.t.Helper()
	result, err := c.CallTool(c.t.Context(), &sdk.CallToolParams{Name: tool, Arguments: a})
	if err != nil {
		c.t.Fatalf("%s: %v", tool, err)
	}
	return result
}

func textOf(result *sdk.CallToolResult) string {
	var text strings.Builder
	for _, part := range result.Content {
		if part, ok := part.(*sdk.TextContent); ok {
			text.WriteString(part.Text)
		}
	}
	return text.String()
}

// gives checks that a call succeeds with exactly this text.
func (c client) gives(tool string, a args, want string) {
	c.t.Helper()
	if result := c.call(tool, a); result.IsError || textOf(result) != want {
		c.t.Errorf("%s %.200v = %q (error: %t), want %q", tool, a, textOf(result), result.IsError, want)
	}
}

// fails checks that a call is an error whose text holds each of wants.
func (c client) fails(tool string, a args, wants ...string) {
	c.t.Helper()
	result := c.call(tool, a)
	for _, want := range wants {
		if !result.IsError || !strings.Contains(textOf(result), want) {
			c.t.Errorf("%s %.200v = %q (error: %t), want an error with %q", tool, a, textOf(result), result.IsError, want)
		}
	}
}
