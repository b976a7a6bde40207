package api

import (
	"cmp"
	"fmt"
	"io"
	"mime"
	"net/http"
	"path"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

func (s *server) download(c echo.Context, ws *workspace.Workspace) error {
	name, err := requiredPath(c)
	if err != nil {
		return err
	}
	file, err := ws.Home.Open(name)
	if err != nil {
		return pathError(err)
	}
	defer func() { _ = file.Close() }()
	info, err := file.Stat()
	if err != nil {
		return err
	}

	w := &contentWriter{Response: c.Response()}
	base := workspace.Display(info.Name())
	setAttachment(w.Header(), base, cmp.Or(mime.TypeByExtension(path.Ext(base)), echo.MIMEOctetStream))
	// Last-Modified counts whole seconds, too coarse to resume by.
	w.Header().Set("Etag", fmt.Sprintf(`"%x-%x"`, uint64(info.ModTime().UnixNano()), info.Size()))
	w.Header().Set(echo.HeaderLastModified, info.ModTime().UTC().Format(http.TimeFormat))
	http.ServeContent(w, c.Request(), "", info.ModTime(), file)
	if w.refused != 0 {
		return refuse(w.refused, "%s: the file has %d bytes", http.StatusText(w.refused), info.Size())
	}
	s.metrics.downloaded.Add(float64(w.Size))
	return nil
}

// contentWriter lets http.ServeContent reach sendfile, and holds back its refusals, which are not JSON.
type contentWriter struct {
	*echo.Response
	refused int
}

func (w *contentWriter) WriteHeader(status int) {
	if status >= http.StatusBadRequest {
		w.refused = status
		return
	}
	w.Response.WriteHeader(status)
}

func (w *contentWriter) Write(p []byte) (int, error) {
	if w.refused != 0 {
		return len(p), nil
	}
	return w.Response.Write(p)
}

func (w *contentWriter) ReadFrom(source io.Reader) (int64, error) {
	n, err := io.Copy(w.Writer, source)
	w.Size += n
	return n, err
}
