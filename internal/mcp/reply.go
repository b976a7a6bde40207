package mcp

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// maxInlineBytes bounds the images of one reply, or one binary file. Models' APIs and clients refuse much more.
const maxInlineBytes = 5 << 20

// describe is a result as a model reads it: the output, then only what is out of the ordinary.
func describe(r *runner.Result) string {
	var text strings.Builder
	text.WriteString(r.Stdout)
	note := func(format string, args ...any) {
		if text.Len() > 0 && !strings.HasSuffix(text.String(), "\n") {
			text.WriteByte('\n')
		}
		fmt.Fprintf(&text, format, args...)
	}
	if r.Stderr != "" {
		note("[stderr]\n%s", r.Stderr)
	}
	if r.Reason == runner.InstallFailed && r.Install != nil && !strings.Contains(r.Stderr, r.Install.Log) {
		note("[install log]\n%s", r.Install.Log)
	}
	if r.Message != "" {
		note("[%s]", r.Message)
	}
	if r.ExitCode != 0 {
		note("[exit code %d]", r.ExitCode)
	}
	if r.REPL != nil && r.REPL.StateLost {
		note("[the REPL %q lost its variables and imports: %s]", r.REPL.Name, r.REPL.LostReason)
	}
	for _, file := range r.Files {
		note("[saved %s, %d bytes]", file.Path, file.Size)
	}
	if r.FilesTruncated {
		note("[more files were saved under out/: see list_files]")
	}
	if text.Len() == 0 {
		return "[no output]"
	}
	return strings.ToValidUTF8(text.String(), "\uFFFD")
}

// attach returns the images among the files that a job saved.
func attach(home *workspace.Dir, files []runner.File) []sdk.Content {
	var content []sdk.Content
	room := int64(maxInlineBytes)
	for _, file := range files {
		// A file that another call has just removed is simply not shown.
		head, err := home.ReadFile(file.Path, sniffBytes)
		if err != nil || imageType(head) == "" {
			continue
		}
		if file.Size > room {
			content = append(content, &sdk.TextContent{Text: fmt.Sprintf("[%s is not shown: a reply holds %d MiB of images]", file.Path, maxInlineBytes>>20)})
		} else if data, err := home.ReadFile(file.Path, file.Size); err == nil {
			room -= file.Size
			content = append(content, &sdk.ImageContent{Data: data, MIMEType: imageType(head)})
		}
	}
	return content
}

const sniffBytes = 512

// imageType is the media type of an image that models can look at, or else empty.
func imageType(head []byte) string {
	if kind := http.DetectContentType(head); slices.Contains([]string{"image/png", "image/jpeg", "image/gif", "image/webp"}, kind) {
		return kind
	}
	return ""
}
