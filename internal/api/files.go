package api

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/labstack/echo/v4"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

// queryPaths gives every `path` of the query. Unlike url.Query, it never drops one that it cannot parse.
func queryPaths(c echo.Context) ([]string, error) {
	query, err := url.ParseQuery(strings.ReplaceAll(c.Request().URL.RawQuery, ";", "%3B"))
	if err != nil {
		return nil, badRequest("the query is malformed: %v", err)
	}
	return query["path"], nil
}

func optionalPath(c echo.Context) (string, error) {
	paths, err := queryPaths(c)
	if len(paths) > 1 {
		return "", badRequest("this route takes one path, not %d", len(paths))
	}
	return strings.Join(paths, ""), err
}

var errNoPath = badRequest("name a file or directory with ?path=")

func requiredPath(c echo.Context) (string, error) {
	name, err := optionalPath(c)
	if err == nil && name == "" {
		return "", errNoPath
	}
	return name, err
}

type listEntry struct {
	Name     string `json:"name"`
	Path     string `json:"path"`
	Size     int64  `json:"size"`
	IsDir    bool   `json:"is_dir"`
	Modified string `json:"modified"`
}

func list(c echo.Context, ws *workspace.Workspace) error {
	name, err := optionalPath(c)
	if err != nil {
		return err
	}
	found, err := ws.Home.List(name)
	if err != nil {
		return pathError(err)
	}
	entries := make([]listEntry, len(found))
	for i, entry := range found {
		shown := workspace.Display(entry.Path)
		entries[i] = listEntry{Name: path.Base(shown), Path: shown, Size: entry.Size, IsDir: entry.IsDir, Modified: rfc3339(entry.Modified)}
	}
	return reply(c, http.StatusOK, struct {
		Entries []listEntry `json:"entries"`
	}{entries})
}

// rfc3339 keeps to four-digit years, whatever time a program gave its file.
func rfc3339(t time.Time) string {
	const lastSecond = 253402300799
	return time.Unix(min(max(t.Unix(), 0), lastSecond), 0).UTC().Format(time.RFC3339)
}

func replyDeleted(c echo.Context) error {
	return send(c, http.StatusOK, []byte(`{"deleted":true}`+"\n"))
}

func deletePath(c echo.Context, ws *workspace.Workspace) error {
	name, err := requiredPath(c)
	if err != nil {
		return err
	}
	if err := ws.Home.Remove(name); err != nil {
		return pathError(err)
	}
	return replyDeleted(c)
}

func (s *server) deleteWorkspace(c echo.Context) error {
	id, err := identityOf(c.Request().Header)
	if err != nil {
		return err
	}
	exchangeOf(c).workspace = id.String()
	if err := s.Workspaces.Delete(c.Request().Context(), id); err != nil {
		return err
	}
	s.Runner.ForgetREPLs(id)
	s.metrics.spacesDeleted.Inc()
	return replyDeleted(c)
}

func (s *server) archive(c echo.Context, ws *workspace.Workspace) error {
	paths, err := queryPaths(c)
	if err != nil {
		return err
	}
	if len(paths) == 0 || slices.Contains(paths, "") {
		return errNoPath
	}
	files, err := s.gather(c.Request().Context(), ws.Home, paths)
	if err != nil {
		return pathError(err)
	}
	response := c.Response()
	setAttachment(response.Header(), "archive.tar", "application/x-tar")
	err = ws.Home.Tar(response, files)
	s.metrics.downloaded.Add(float64(response.Size))
	return pathError(err)
}

// gather lists the regular files at and below paths, sorted and each once. It stops as soon as they pass a limit.
func (s *server) gather(ctx context.Context, home *workspace.Dir, paths []string) ([]workspace.Entry, error) {
	files := map[string]workspace.Entry{}
	var total int64
	add := func(entry workspace.Entry) error {
		if _, seen := files[entry.Path]; seen {
			return nil
		}
		if err := s.checkBatch("the archive", len(files)+1, total+min(entry.Size, s.Config.MaxBatchBytes+1)); err != nil {
			return err
		}
		files[entry.Path], total = entry, total+entry.Size
		return nil
	}
	// Links give one tree any number of names, and each is another walk.
	deadline := time.Now().Add(s.Config.ClientTimeout)
	for _, name := range slices.Compact(slices.Sorted(slices.Values(paths))) {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		if time.Now().After(deadline) {
			return nil, refuse(http.StatusRequestEntityTooLarge, "finding the files took longer than client_timeout: name fewer paths")
		}
		if err := home.EachFile(name, add); err != nil {
			return nil, err
		}
	}
	return slices.SortedFunc(maps.Values(files), func(a, b workspace.Entry) int { return strings.Compare(a.Path, b.Path) }), nil
}

func (s *server) checkBatch(what string, count int, bytes int64) error {
	if count > s.Config.MaxBatchFiles {
		return tooLarge(what, int64(s.Config.MaxBatchFiles), "files", "max_batch_files")
	}
	if bytes > s.Config.MaxBatchBytes {
		return tooLarge(what, s.Config.MaxBatchBytes, "bytes", "max_batch_bytes")
	}
	return nil
}

// setAttachment names a download as RFC 6266 says, and keeps a browser from running it as our page.
func setAttachment(header http.Header, name, contentType string) {
	plain := strings.Map(func(r rune) rune {
		if r < ' ' || r > '~' || strings.ContainsRune(`"\%;`, r) {
			return '_'
		}
		return r
	}, name)
	disposition := fmt.Sprintf(`attachment; filename="%s"`, plain)
	if plain != name {
		disposition += "; filename*=UTF-8''" + strings.ReplaceAll(url.QueryEscape(name), "+", "%20")
	}
	header.Set(echo.HeaderContentDisposition, disposition)
	header.Set(echo.HeaderContentType, contentType)
	header.Set(echo.HeaderContentSecurityPolicy, "sandbox")
}
