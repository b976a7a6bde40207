package mcp_test

import (
	"bytes"
	"encoding/base64"
	"encoding/json"
	"image"
	"image/png"
	"strings"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestRunning(t *testing.T) {
	c := overStdio(t, sandboxtest.New(t, "max_command_bytes: 100"))
	c.gives("run_code", args{"code": "print(input() * 2)", "stdin": "ab"}, "abab\n")
	c.gives("run_code", args{"code": "echo hi", "language": "Shell"}, "hi\n")
	c.gives("run_command", args{"command": "true"}, "[no output]")
	c.gives("run_command", args{"command": "printf a; echo b >&2; echo x >out/r.txt"}, "a\n[stderr]\nb\n[saved out/r.txt, 2 bytes]")
	c.fails("run_command", args{"command": "exit 3"}, "[exit code 3]")
	c.fails("run_command", args{"command": "sleep 1000", "timeout_seconds": 0.2}, "time")
	c.fails("run_command", args{"command": " "}, "empty")
	c.fails("run_command", args{"command": strings.Repeat(":", 101)}, "longer than 100 bytes")
	c.fails("run_code", args{"code": "1", "language": "cobol"}, "unknown language", "python")
	c.fails("run_code", args{"code": "1", "language": "php", "deps": []string{"a"}}, "php")
}

func TestREPLKeepsStateAndSaysWhenItIsLost(t *testing.T) {
	c := overStdio(t, sandboxtest.New(t, ""))
	c.gives("run_code", args{"repl": "p", "code": "x = 20"}, "[no output]")
	c.gives("run_code", args{"repl": "n", "language": "node", "code": "let y = 4; y"}, "4\n")
	c.fails("run_code", args{"repl": "p", "code": "1/0"}, "ZeroDivisionError")
	c.gives("run_code", args{"repl": "p", "code": "x + 1"}, "21\n")
	c.gives("run_code", args{"repl": "n", "code": "y ** 2"}, "16\n")
	c.fails("run_code", args{"repl": "p", "code": "import os; os._exit(1)"}, "lost its variables")
}

func TestModelChoosesNeitherNetworkNorImage(t *testing.T) {
	c := overStdio(t, sandboxtest.New(t, ""))
	for name, value := range map[string]any{"network": "bridge", "image": sandboxtest.Image(t, "shell"), "env": args{"CODE_NETWORK": "bridge"}} {
		c.fails("run_code", args{"code": "1", name: value}, name)
		c.fails("run_command", args{"command": "true", name: value}, name)
	}
	c.gives("run_code", args{"code": "import socket; print(socket.if_nameindex())"}, "[(1, 'lo')]\n")
}

func TestSchemasHaveOneTypeForEachArgument(t *testing.T) {
	tools, err := overStdio(t, sandboxtest.New(t, "")).ListTools(t.Context(), nil)
	if err != nil {
		t.Fatal(err)
	}
	text, err := json.Marshal(tools)
	if err != nil || bytes.Contains(text, []byte(`"type":[`)) || !bytes.Contains(text, []byte(`"deps":{"description":"Packages`)) {
		t.Errorf("tools = %s, %v", text, err)
	}
}

func TestFiles(t *testing.T) {
	c := overStdio(t, sandboxtest.New(t, "max_upload_bytes: 1000\nmax_stdout_bytes: 20"))
	c.gives("write_file", args{"path": "/workspace/a b/ü.csv", "content": "BMI,x\r\n"}, "wrote 7 bytes to /workspace/a b/ü.csv")
	c.gives("read_file", args{"path": "a b/ü.csv"}, "BMI,x\r\n")
	c.gives("run_command", args{"command": "echo >>'a b/ü.csv'"}, "[no output]")
	c.gives("list_files", args{"path": "a b"}, "a b/ü.csv\t8 bytes\n")
	c.gives("list_files", args{"path": "out"}, "[empty]")
	if got := textOf(c.call("list_files", nil)); !strings.Contains(got, "a b/\nfiles/\nout/\n") {
		t.Errorf("the root holds %q", got)
	}

	c.call("write_file", args{"path": "long", "content": strings.Repeat("語", 10)})
	c.gives("read_file", args{"path": "long"}, strings.Repeat("語", 7)+"[the file has 30 bytes: go on with offset 21]")
	c.gives("read_file", args{"path": "long", "offset": 21}, strings.Repeat("語", 3))
	c.fails("read_file", args{"path": "long", "offset": 31}, "offset")

	c.fails("write_file", args{"path": "big", "content": strings.Repeat("x", 1001)}, "larger than 1000 bytes")
	c.fails("write_file", args{"path": "bad", "content": "!!", "base64": true}, "not base64")
	c.fails("read_file", args{"path": "missing"}, "missing")
}

func TestPathsStayInTheWorkspace(t *testing.T) {
	canary := sandboxtest.WriteFile(t, "canary", "canary")
	c := overStdio(t, sandboxtest.New(t, ""))
	c.gives("run_command", args{"command": "ln -s " + canary + " out/link.png"}, "[no output]")
	for _, path := range []string{canary, "out/link.png", "../x", "/workspace/../x"} {
		c.fails("read_file", args{"path": path}, "bad path")
	}
	c.fails("write_file", args{"path": canary, "content": ""}, "bad path")
	c.fails("list_files", args{"path": "/"}, "bad path")
}

func TestImagesComeBackAsImages(t *testing.T) {
	var picture bytes.Buffer
	if err := png.Encode(&picture, image.NewGray(image.Rect(0, 0, 2, 2))); err != nil {
		t.Fatal(err)
	}
	c := overStdio(t, sandboxtest.New(t, ""))
	c.call("write_file", args{"path": "p", "content": base64.StdEncoding.EncodeToString(picture.Bytes()), "base64": true})
	for _, result := range []*sdk.CallToolResult{
		c.call("read_file", args{"path": "p"}),
		c.call("run_command", args{"command": "cp p out/a.png; echo text >out/b.png"}),
	} {
		got, ok := result.Content[len(result.Content)-1].(*sdk.ImageContent)
		if !ok || got.MIMEType != "image/png" || !bytes.Equal(got.Data, picture.Bytes()) {
			t.Errorf("content = %+v, want the picture last", result.Content)
		}
	}

	if got := textOf(c.call("run_command", args{"command": "truncate -s 6M out/a.png"})); !strings.Contains(got, "out/a.png is not shown") {
		t.Errorf("a large image gives %q", got)
	}
	c.fails("read_file", args{"path": "out/a.png"}, "6291456 bytes")

	c.call("write_file", args{"path": "blob", "content": "AAEC", "base64": true})
	blob, ok := c.call("read_file", args{"path": "blob"}).Content[0].(*sdk.EmbeddedResource)
	if !ok || !bytes.Equal(blob.Resource.Blob, []byte{0, 1, 2}) {
		t.Errorf("a binary file gives %+v", blob)
	}
}
