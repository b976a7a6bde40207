package mcp

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"path"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

const maxListed = 1000

type writeFileArgs struct {
	Path    string `json:"path" jsonschema:"Where to write, relative to /workspace. Missing folders are made."`
	Content string `json:"content" jsonschema:"The whole content."`
	Base64  bool   `json:"base64,omitempty" jsonschema:"True if content is base64, for a binary file."`
}

type readFileArgs struct {
	Path   string `json:"path" jsonschema:"The file, relative to /workspace."`
	Offset int64  `json:"offset,omitempty" jsonschema:"The byte to start at, to go on reading a long text."`
}

type listFilesArgs struct {
	Path string `json:"path,omitempty" jsonschema:"The folder, relative to /workspace. By default /workspace itself."`
}

func (s *Server) addFileTools() {
	readOnly := &sdk.ToolAnnotations{ReadOnlyHint: true, OpenWorldHint: new(false)}
	addTool(s, &sdk.Tool{
		Name: "write_file", Title: "Write a file", Annotations: &sdk.ToolAnnotations{IdempotentHint: true, OpenWorldHint: new(false)},
		Description: fmt.Sprintf("Create or replace a file in the workspace, of up to %d bytes.", s.config.MaxUploadBytes),
	}, s.writeFile)
	addTool(s, &sdk.Tool{
		Name: "read_file", Title: "Read a file", Annotations: readOnly,
		Description: "Read a file in the workspace. Text comes as text, in parts if it is long; PNG, JPEG, GIF and WebP as an image; " +
			"anything else as an attached resource.",
	}, s.readFile)
	addTool(s, &sdk.Tool{
		Name: "list_files", Title: "List files", Annotations: readOnly,
		Description: "List one folder of the workspace, with sizes. A folder's name ends in a slash.",
	}, listFiles)
}

// relative also takes a path as code in the sandbox sees it, which is how a model often knows it.
func relative(unsafeName string) string {
	if rest, found := strings.CutPrefix(unsafeName, workspace.MountPoint); found && (rest == "" || rest[0] == '/') {
		return "." + rest
	}
	return unsafeName
}

func (s *Server) writeFile(_ context.Context, c call, in writeFileArgs) (_ *sdk.CallToolResult, err error) {
	content := []byte(in.Content)
	if in.Base64 {
		if content, err = base64.RawStdEncoding.DecodeString(strings.TrimRight(in.Content, "=\r\n ")); err != nil {
			return nil, fmt.Errorf("content is not base64: %w", err)
		}
	}
	if int64(len(content)) > s.config.MaxUploadBytes {
		return nil, fmt.Errorf("content is larger than %d bytes (max_upload_bytes)", s.config.MaxUploadBytes)
	}
	size, err := c.workspace.Put(relative(in.Path), bytes.NewReader(content))
	if err != nil {
		return nil, err
	}
	return textResult(fmt.Sprintf("wrote %d bytes to %s", size, in.Path)), nil
}

func (s *Server) readFile(_ context.Context, c call, in readFileArgs) (*sdk.CallToolResult, error) {
	name := relative(in.Path)
	file, err := c.workspace.Home.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if in.Offset < 0 || in.Offset > info.Size() {
		return nil, fmt.Errorf("offset must be from 0 to the file's size, %d", info.Size())
	}
	head, err := readPart(file, 0, sniffBytes)
	if err != nil {
		return nil, err
	}
	// Sniffing alone would take a table that starts with "BMI" for a bitmap.
	if kind := http.DetectContentType(head); bytes.IndexByte(head, 0) >= 0 || imageType(head) != "" || kind == "application/pdf" {
		return readBinary(file, name, kind, info.Size())
	}
	part, err := readPart(file, in.Offset, s.config.MaxStdoutBytes+utf8.UTFMax)
	if err != nil {
		return nil, err
	}
	return textPart(part, int(s.config.MaxStdoutBytes), in.Offset, info.Size()), nil
}

func readPart(file *os.File, offset, limit int64) ([]byte, error) {
	return io.ReadAll(io.NewSectionReader(file, offset, limit))
}

// textPart cuts part at the first start of a character from limit on.
func textPart(part []byte, limit int, offset, size int64) *sdk.CallToolResult {
	end := min(limit, len(part))
	for end < len(part) && !utf8.RuneStart(part[end]) {
		end++
	}
	result := textResult(strings.ToValidUTF8(string(part[:end]), "\uFFFD"))
	if next := offset + int64(end); next < size {
		result.Content = append(result.Content, &sdk.TextContent{Text: fmt.Sprintf("[the file has %d bytes: go on with offset %d]", size, next)})
	}
	return result
}

func readBinary(file *os.File, name, kind string, size int64) (*sdk.CallToolResult, error) {
	if size > maxInlineBytes {
		return nil, fmt.Errorf("the file is not text and has %d bytes, more than the %d that a reply holds: inspect or shrink it with run_code", size, maxInlineBytes)
	}
	data, err := readPart(file, 0, size)
	if err != nil {
		return nil, err
	}
	if imageType(data) != "" {
		return &sdk.CallToolResult{Content: []sdk.Content{&sdk.ImageContent{Data: data, MIMEType: kind}}}, nil
	}
	address := url.URL{Scheme: "file", Path: path.Join(workspace.MountPoint, name)}
	return &sdk.CallToolResult{Content: []sdk.Content{
		&sdk.EmbeddedResource{Resource: &sdk.ResourceContents{URI: address.String(), MIMEType: kind, Blob: data}},
	}}, nil
}

func listFiles(_ context.Context, c call, in listFilesArgs) (*sdk.CallToolResult, error) {
	entries, err := c.workspace.Home.List(cmp.Or(relative(in.Path), "."))
	if err != nil {
		return nil, err
	}
	if len(entries) == 0 {
		return textResult("[empty]"), nil
	}
	var text strings.Builder
	for _, entry := range entries[:min(len(entries), maxListed)] {
		name := workspace.Display(entry.Path)
		if strings.ContainsFunc(name, unicode.IsControl) {
			name = strconv.Quote(name)
		}
		if entry.IsDir {
			fmt.Fprintf(&text, "%s/\n", name)
		} else {
			fmt.Fprintf(&text, "%s\t%d bytes\n", name, entry.Size)
		}
	}
	if len(entries) > maxListed {
		fmt.Fprintf(&text, "[and %d more: use run_command to search them]\n", len(entries)-maxListed)
	}
	return textResult(text.String()), nil
}
