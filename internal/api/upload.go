package api

import (
	"fmt"
	"io"
	"net/http"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

type uploadedFile struct {
	Path  string `json:"path"`
	Name  string `json:"name"`
	Size  int64  `json:"size"`
	Bytes int64  `json:"bytes"`
}

// intake is the files of one request, on their way to files/.
type intake struct {
	*workspace.Upload
	server *server
	// check applies the route's own limits to the files so far.
	check func(count int, bytes int64) error
	files []uploadedFile
	bytes int64
}

func (in *intake) add(part *formPart) error {
	if part.filename == "" {
		return badRequest("the part %q has no file name (with curl, write -F %s=@FILE)", part.field, part.field)
	}
	name, err := workspace.UploadName(part.filename)
	if err != nil {
		return err
	}
	limit := in.server.Config.MaxUploadBytes
	content := &cappedReader{Reader: part, check: func(read int64) error {
		if read > limit {
			return tooLarge(fmt.Sprintf("the file %q", name), limit, "bytes", "max_upload_bytes")
		}
		return in.check(len(in.files)+1, in.bytes+read)
	}}
	path := workspace.FilesDir + "/" + name
	size, err := in.Add(path, content)
	in.files = append(in.files, uploadedFile{Path: path, Name: name, Size: size, Bytes: size})
	in.bytes += size
	return err
}

func (in *intake) commit() error {
	if err := in.Commit(); err != nil {
		return err
	}
	in.server.metrics.uploaded.Add(float64(in.bytes))
	return nil
}

// receive stores the parts named field, or none of them.
func (in *intake) receive(r *http.Request, field string) error {
	defer in.Discard()
	media, boundary, err := mediaType(r)
	if err != nil {
		return err
	}
	if media != multipartType {
		return refuse(http.StatusUnsupportedMediaType, "send files as %s (with curl, write -F %s=@FILE)", multipartType, field)
	}
	err = eachPart(r.Body, boundary, func(part *formPart) error {
		if part.field != field {
			return nil
		}
		return in.add(part)
	})
	if err != nil {
		return err
	}
	if len(in.files) == 0 {
		return badRequest("the request has no part named %q", field)
	}
	return in.commit()
}

func (s *server) uploadFile(c echo.Context, ws *workspace.Workspace) error {
	in := intake{Upload: ws.NewUpload(), server: s, check: func(count int, _ int64) error {
		if count > 1 {
			return badRequest("this route takes one file; /v1/files/batch takes several")
		}
		return nil
	}}
	if err := in.receive(c.Request(), "file"); err != nil {
		return err
	}
	return reply(c, http.StatusOK, in.files[0])
}

func (s *server) uploadBatch(c echo.Context, ws *workspace.Workspace) error {
	in := intake{Upload: ws.NewUpload(), server: s, check: func(count int, bytes int64) error {
		return s.checkBatch("the batch", count, bytes)
	}}
	if err := in.receive(c.Request(), "files"); err != nil {
		return err
	}
	return reply(c, http.StatusOK, struct {
		Files []uploadedFile `json:"files"`
	}{in.files})
}

// attachments takes the files that come with a job. Without a workspace they are for a one-off sandbox.
func (s *server) attachments(ws *workspace.Workspace) *intake {
	upload := s.Workspaces.NewUpload()
	if ws != nil {
		upload = ws.NewUpload()
	}
	return &intake{Upload: upload, server: s, check: func(count int, _ int64) error {
		if count > s.Config.MaxAttachments {
			return tooLarge("the request", int64(s.Config.MaxAttachments), "files", "max_attachments")
		}
		return nil
	}}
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
