package api

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"mime"
	"strings"
	"sync"
)

// mime/multipart would halve the speed of an upload with its fixed 4 KiB window, refuses a file name that holds
// a control character, and takes a body that ends within a part's headers for a whole one.

const maxPartHeaders = 16 << 10

var formBuffers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, 256<<10) }}

// formPart is the current part of a multipart body, and reads as its content. Its errors are the client's.
type formPart struct {
	field, filename string

	body *bufio.Reader
	// delimiter is a line break, two hyphens and the boundary.
	delimiter []byte
	// known is how many of the buffered bytes are known to be content.
	known int
}

// eachPart streams a body of RFC 7578 to its very end, after which net/http notices a client that leaves.
func eachPart(body io.Reader, boundary string, handle func(*formPart) error) error {
	part := &formPart{body: formBuffers.Get().(*bufio.Reader), delimiter: []byte("\n--" + boundary)}
	defer formBuffers.Put(part.body)
	defer part.body.Reset(nil)
	// With a line break in front, what comes before the first boundary is a part like any other.
	part.body.Reset(io.MultiReader(strings.NewReader("\n"), body))

	for first := true; ; first = false {
		more, err := part.next(first)
		if err != nil {
			return err
		}
		if !more {
			break
		}
		if err := handle(part); err != nil {
			return err
		}
	}
	if _, err := io.Copy(io.Discard, part.body); err != nil {
		return bodyError(err)
	}
	return nil
}

func (p *formPart) Read(buffer []byte) (int, error) {
	if p.known == 0 {
		if err := p.scan(); err != nil {
			return 0, err
		}
	}
	n, err := p.body.Read(buffer[:min(len(buffer), p.known)])
	p.known -= n
	return n, err
}

// scan finds more content, or gives io.EOF when the delimiter is next.
func (p *formPart) scan() error {
	window, err := p.body.Peek(max(p.body.Buffered(), len(p.delimiter)+len("--")))
	if err != nil {
		return cutForm(err)
	}
	switch i := bytes.Index(window, p.delimiter); {
	case i < 0:
		p.known = len(window) - len(p.delimiter) + 1
	case i > 0:
		p.known = i
	default:
		if after := window[len(p.delimiter):]; bytes.HasPrefix(after, []byte("--")) || bytes.ContainsAny(after[:1], " \t\r\n") {
			return io.EOF
		}
		p.known = 1
	}
	return nil
}

func cutForm(err error) error {
	if errors.Is(err, io.EOF) {
		return badRequest("the multipart body ends before its closing boundary")
	}
	return bodyError(err)
}

// next moves past the rest of this part and the headers of the one after it, if there is one.
func (p *formPart) next(first bool) (more bool, err error) {
	if _, err := io.Copy(io.Discard, p); err != nil {
		return false, err
	}
	_, _ = p.body.Discard(len(p.delimiter)) // scan has seen it, and two bytes more
	if after, _ := p.body.Peek(2); string(after) == "--" {
		return false, nil
	}
	line, err := p.body.ReadSlice('\n')
	if err != nil {
		return false, cutForm(err)
	}
	if len(bytes.TrimSpace(line)) > 0 {
		return false, badRequest("a part holds the multipart boundary")
	}
	// The first boundary shows whether the body was written with CRLF, as it should be, or LF.
	if first && bytes.HasSuffix(line, []byte("\r\n")) {
		p.delimiter = append([]byte("\r"), p.delimiter...)
	}
	return true, p.readHeaders()
}

func (p *formPart) readHeaders() error {
	lineBreak := p.delimiter[:bytes.IndexByte(p.delimiter, '-')]
	var headers []byte
	for {
		if next, _ := p.body.Peek(len(lineBreak)); bytes.Equal(next, lineBreak) {
			break
		}
		line, err := p.body.ReadSlice('\n')
		if len(headers)+len(line) > maxPartHeaders {
			return badRequest("a part's headers are longer than %d bytes", maxPartHeaders)
		}
		if err != nil {
			return cutForm(err)
		}
		if line[0] == ' ' || line[0] == '\t' {
			headers = bytes.TrimRight(headers, "\r\n") // a folded line
		}
		headers = append(headers, line...)
	}
	// The blank line is read as content, since for an empty part it may be the start of the delimiter.
	if _, err := io.CopyN(io.Discard, p, int64(len(lineBreak))); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	return p.parseHeaders(string(headers))
}

func (p *formPart) parseHeaders(headers string) error {
	var disposition string
	for line := range strings.Lines(headers) {
		name, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); strings.ToLower(name) {
		case "content-disposition":
			disposition = value
		case "content-transfer-encoding":
			if encoding := strings.ToLower(value); encoding != "binary" && encoding != "8bit" && encoding != "7bit" {
				return badRequest("send a part's bytes as they are, not as %.40q", value)
			}
		}
	}
	_, params, err := mime.ParseMediaType(disposition)
	if err != nil {
		return badRequest("a part's Content-Disposition is missing or malformed: %v", err)
	}
	p.field, p.filename = params["name"], params["filename"]
	return nil
}
