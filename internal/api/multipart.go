package api

import (
	"bufio"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"sync"

	"github.com/labstack/echo/v4"
)

const multipartType = "multipart/form-data"

// mediaType gives a request's content type, which is empty if it has none, and its multipart boundary.
func mediaType(r *http.Request) (media, boundary string, err error) {
	header := r.Header.Get(echo.HeaderContentType)
	if encoding := r.Header.Get(echo.HeaderContentEncoding); encoding != "" && encoding != "identity" {
		return "", "", refuse(http.StatusUnsupportedMediaType, "send the body uncompressed, not as %.40q", encoding)
	}
	if header == "" || header == jsonType {
		return header, "", nil
	}
	media, params, err := mime.ParseMediaType(header)
	if err != nil {
		return "", "", refuse(http.StatusUnsupportedMediaType, "the Content-Type is malformed: %v", err)
	}
	if media == multipartType && params["boundary"] == "" {
		return "", "", badRequest("the Content-Type has no boundary; let the HTTP client set that header")
	}
	return media, params["boundary"], nil
}

// formPart is one part of a multipart body. Its read errors are the client's.
type formPart struct {
	field, filename string
	content         io.Reader
}

func (p *formPart) Read(buffer []byte) (int, error) {
	n, err := p.content.Read(buffer)
	if err != nil && err != io.EOF { //nolint:errorlint // a wrapped one is a cut body
		return n, bodyError(err)
	}
	return n, err
}

// mime/multipart asks for 4 KiB at a time, which would cost a system call each.
var bodyBuffers = sync.Pool{New: func() any { return bufio.NewReaderSize(nil, 256<<10) }}

// eachPart streams a multipart body to its very end, after which net/http notices a client that leaves.
func eachPart(r *http.Request, boundary string, handle func(*formPart) error) error {
	body := bodyBuffers.Get().(*bufio.Reader)
	defer bodyBuffers.Put(body)
	body.Reset(r.Body)
	defer body.Reset(nil)

	parts := multipart.NewReader(body, boundary)
	for {
		part, err := parts.NextPart()
		if err == io.EOF { //nolint:errorlint // a wrapped one is a cut body
			break
		}
		if err != nil {
			return bodyError(err)
		}
		_, params, err := mime.ParseMediaType(part.Header.Get(echo.HeaderContentDisposition))
		if err != nil {
			return badRequest("a part's Content-Disposition is malformed: %v", err)
		}
		if err := handle(&formPart{field: params["name"], filename: params["filename"], content: part}); err != nil {
			return err
		}
	}
	if _, err := io.Copy(io.Discard, body); err != nil {
		return bodyError(err)
	}
	return nil
}

// cappedReader fails, where io.LimitReader would end as if all were well.
type cappedReader struct {
	io.Reader
	check func(read int64) error
	read  int64
}

func (r *cappedReader) Read(buffer []byte) (int, error) {
	n, err := r.Reader.Read(buffer)
	r.read += int64(n)
	if over := r.check(r.read); over != nil {
		return 0, over
	}
	return n, err
}
