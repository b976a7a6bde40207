package api_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"mime"
	"net/http"
	"strings"
	"testing"
	"time"
)

func TestUploadAndDownload(t *testing.T) {
	c := serve(t, "")
	for given, name := range map[string]string{
		"a b.txt": "a b.txt", "报告 😀.csv": "报告 😀.csv", `say "hi"; 100%+&.html`: `say "hi"; 100%+&.html`, ".env": ".env",
		"../../etc/passwd": "passwd", `C:\Users\me\b.txt`: "b.txt", "tab\tname": "tabname", strings.Repeat("n", 255): strings.Repeat("n", 255),
	} {
		content := "content of " + given + "\r\n--\r\n"
		size := int64(len(content))
		equal(t, given, decode[entry](t, c.upload(given, content)), entry{Name: name, Path: "files/" + name, Size: size, Bytes: size})
		c.wantFile("files/"+name, content)
		kind, params, err := mime.ParseMediaType(c.get(at("/v1/path", "files/"+name)).Header.Get("Content-Disposition"))
		must(t, err)
		equal(t, "the download's name", kind+" "+params["filename"], "attachment "+name)
	}
	wantStatus(t, c.upload("a b.txt", "replaced"), 200)
	equal(t, "the command's view", c.sh(`echo ! >>"files/a b.txt"; cat "files/a b.txt"; find files ! -user "$(id -u)"`), "replaced!\n")

	// Control characters, both encoded as RFC 2231 says and raw.
	for _, parameter := range []string{`filename*=UTF-8''c%01%0A%C3%A9`, "filename=\"c\x01\x1b\x7fé\""} {
		body := "--b\r\nContent-Disposition: form-data; name=file; " + parameter + "\r\n\r\nx\r\n--b--"
		equal(t, parameter, decode[entry](t, c.post("/v1/files", body, "Content-Type", "multipart/form-data; boundary=b")).Name, "cé")
	}
}

func TestNamesThatAreNotUTF8(t *testing.T) {
	c := serve(t, "")
	reply := c.exec(`printf 1 >"out/$(printf 'caf\351')"; printf 2 >"out/$(printf 'caf\350')"`)
	entries := c.list("out")
	if len(reply.Files) != 2 || len(entries) != 2 {
		t.Fatalf("%v lists as %v", reply, entries)
	}
	for i, want := range []string{"2", "1"} {
		c.wantFile(reply.Files[i].Path, want)
		c.wantFile(entries[i].Path, want)
	}
	c.wantFile("out/caf\xe9", "1")
	equal(t, "archive", members(t, c.get(at("/v1/archive", "out"))), "out/caf\xe8=2 out/caf\xe9=1")
	wantStatus(t, c.delete(at("/v1/path", entries[0].Path)), 200)
	c.wantFile(decode[entry](t, c.upload("\xff.bin", "3")).Path, "3")
	equal(t, "on disk", c.sh(`cat out/* "files/$(printf '\377').bin"`), "13")
}

func TestRangesAndHead(t *testing.T) {
	c := serve(t, "")
	c.sh("printf 0123456789 >f; touch -d '2020-02-03 04:05:06 UTC' f")
	const path, modified = "/v1/path?path=f", "Mon, 03 Feb 2020 04:05:06 GMT"
	head := c.Do(http.MethodHead, path, c.id, nil)
	equal(t, "HEAD", fmt.Sprintln(head.Status, head.Header.Get("Content-Length"), head.Header.Get("Last-Modified")), "200 10 "+modified+"\n")
	equal(t, "HEAD of nothing", c.Do(http.MethodHead, path+"x", c.id, nil).Status, 404)
	rest := c.get(path, "Range", "bytes=4-", "If-Range", head.Header.Get("Etag"))
	equal(t, "a range", fmt.Sprintln(rest.Status, rest.Header.Get("Content-Range"), string(rest.Body)), "206 bytes 4-9/10 456789\n")
	wantStatus(t, c.get(path, "If-Modified-Since", modified), 304)
	wantStatus(t, c.get(path, "Range", "bytes=10-"), 416)
	c.sh("printf abcdefghij >f")
	equal(t, "resuming a changed file", string(c.get(path, "Range", "bytes=4-", "If-Range", head.Header.Get("Etag")).Body), "abcdefghij")
}

func TestUploadLimitsAndBatches(t *testing.T) {
	c := serve(t, "max_upload_bytes: 10\nmax_batch_files: 3\nmax_batch_bytes: 20")
	const ten = "0123456789"
	batch := func(contents ...string) response {
		var parts []part
		for i, content := range contents {
			parts = append(parts, part{"files", fmt.Sprint(9 - i), content})
		}
		return c.postForm("/v1/files/batch", parts...)
	}
	equal(t, "the order", names(decode[struct{ Files []entry }](t, batch(ten, "", ten)).Files), "9 8 7")

	wantError(t, c.upload("9", ten+"x"), "too_large", "max_upload_bytes")
	wantError(t, batch("new", ten+"x"), "too_large", "max_upload_bytes")
	wantError(t, batch("new", "", "", ""), "too_large", "max_batch_files")
	wantError(t, batch("new", ten, ten), "too_large", "max_batch_bytes")
	wantError(t, batch(), "bad_request", `"files"`)
	wantError(t, c.postForm("/v1/files/batch", part{"files", "9", "new"}, part{"files", `x\9`, ""}), "bad_request", "two files")
	wantError(t, c.postForm("/v1/files", part{"file", "9", "new"}, part{"file", "b", ""}), "bad_request", "batch")
	wantError(t, c.postForm("/v1/files", part{"upload", "9", "new"}), "bad_request", `"file"`)
	wantError(t, c.postForm("/v1/files", part{"file", "", "new"}), "bad_request", "file name")
	for _, name := range []string{"..", "dir/", "\t", strings.Repeat("n", 256)} {
		wantError(t, c.upload(name, ""), "bad_request", "name")
	}
	wantError(t, c.post("/v1/files", "{}", "Content-Type", "application/json"), "unsupported_media_type", "multipart")

	// A body that is whole as HTTP goes, but lacks its end as multipart.
	body, contentType := form(t, part{"files", "9", "new"}, part{"files", "8", "new"})
	for length := range len(body) - len("\r\n") {
		wantError(t, c.post("/v1/files/batch", body[:length], "Content-Type", contentType), "bad_request", "")
	}
	c.sh("mkdir files/dir")
	wantError(t, c.postForm("/v1/files/batch", part{"files", "9", "new"}, part{"files", "dir", ""}), "bad_request", "directory")
	equal(t, "after the refusals", names(c.list("files")), "7 8 9 dir")
	c.wantFile("files/9", ten)
}

func TestList(t *testing.T) {
	c := serve(t, "")
	equal(t, "a new workspace", names(decode[struct{ Entries []entry }](t, c.get("/v1/list")).Entries), "files out tmp")
	c.sh("mkdir -p d/sub/deeper; cd d; printf abc >b; touch .hidden Z 'a;b'; touch -d '2020-02-03 04:05:06 +0100' b; ln -s sub link")
	entries := c.list("./d/")
	equal(t, "names", names(entries), ".hidden Z a;b b link sub")
	equal(t, "a file", entries[3], entry{Name: "b", Path: "d/b", Size: 3, Modified: "2020-02-03T03:05:06Z"})
	equal(t, "directories", entries[4].IsDir && entries[5].IsDir, true)
	equal(t, "through a link", c.list("d/link")[0].Path, "d/link/deeper")
	wantError(t, c.get("/v1/list?path=d/a;b"), "bad_request", "not a directory")
	wantError(t, c.get("/v1/list?path=%zz"), "bad_request", "query")
}

// members gives an archive as NAME=CONTENT words.
func members(t *testing.T, got response) string {
	t.Helper()
	wantStatus(t, got, http.StatusOK)
	var all []string
	for archive := tar.NewReader(bytes.NewReader(got.Body)); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return strings.Join(all, " ")
		}
		must(t, err)
		content, err := io.ReadAll(archive)
		must(t, err)
		all = append(all, header.Name+"="+string(content))
	}
}

func TestArchive(t *testing.T) {
	c := serve(t, "max_batch_files: 3\nmax_batch_bytes: 5")
	c.sh("mkdir -p out/sub/empty; printf 1 >out/z; printf 2 >out/sub/a; printf 3 >files/a; ln -s z out/link; mkfifo out/fifo; touch fourth; printf 123456 >big")
	archive := func(paths ...string) response { return c.get(at("/v1/archive", paths...)) }
	equal(t, "sorted, each once", members(t, archive("out/z", "out", "./files/a", "out/sub/", "files")), "files/a=3 out/sub/a=2 out/z=1")
	equal(t, "no files", members(t, archive("tmp")), "")
	wantError(t, archive("out", "missing"), "not_found", "missing")
	wantError(t, archive("out", "files", "fourth"), "too_large", "max_batch_files")
	wantError(t, archive("big"), "too_large", "max_batch_bytes")
	wantError(t, archive(), "bad_request", "path")
}

func TestBadPaths(t *testing.T) {
	c := serve(t, "")
	c.sh("echo >files/a; mkfifo fifo; python3 -c 'import socket; socket.socket(socket.AF_UNIX).bind(\"socket\")'")
	for _, route := range [][2]string{{"GET", "/v1/path"}, {"GET", "/v1/list"}, {"GET", "/v1/archive"}, {"DELETE", "/v1/path"}} {
		for _, path := range []string{"/etc/passwd", "/workspace/files", "..", "files/../files", "a\x00b", strings.Repeat("n", 256), strings.Repeat("n/", 3000)} {
			wantError(t, c.Do(route[0], at(route[1], path), c.id, nil), "bad_request", "path")
		}
		for _, path := range []string{"missing", "files/a/b", "fifo/a"} {
			wantError(t, c.Do(route[0], at(route[1], path), c.id, nil), "not_found", path)
		}
		wantError(t, c.Do(route[0], at(route[1], "files/a"), c.another(t).id, nil), "not_found", "files/a")
	}
	for _, path := range []string{"fifo", "socket"} {
		wantError(t, c.get(at("/v1/path", path)), "not_found", "regular file")
		wantError(t, c.get(at("/v1/archive", path)), "not_found", "regular file")
		wantError(t, c.get(at("/v1/list", path)), "bad_request", "directory")
	}
	wantError(t, c.get(at("/v1/path", "files")), "not_found", "regular file")
	wantError(t, c.get("/v1/path"), "bad_request", "path")
	wantError(t, c.delete(at("/v1/path", "files/a", "fifo")), "bad_request", "one path")
}

func TestDelete(t *testing.T) {
	c := serve(t, "")
	uid := c.sh("id -u")
	c.sh(`touch keep /tmp/scratch; mkdir deep; cd deep; python3 -c "
import os
for _ in range(3000): os.mkdir('d'); os.chdir('d')
open('f', 'w')"; chmod 0 d .`)
	wantError(t, c.get(at("/v1/archive", "deep")), "bad_request", "longer")
	for _, root := range []string{"", ".", "./", ".//."} {
		wantError(t, c.delete(at("/v1/path", root)), "bad_request", "")
	}
	equal(t, "the reply", string(c.delete(at("/v1/path", "deep")).Body), `{"deleted":true}`+"\n")
	equal(t, "what is left", names(c.list("")), "files keep out tmp")

	running := c.hold(untilReleased + "; touch late")
	deleting := c.background(c.build(http.MethodDelete, "/v1/workspace", nil))
	time.Sleep(50 * time.Millisecond) // the outcome is the same if the deletion comes later
	c.release()
	equal(t, "the command that was running", result(t, running()).ExitCode, 0)
	wantStatus(t, deleting(), 200)
	equal(t, "a second deletion", string(c.delete("/v1/workspace").Body), `{"deleted":true}`+"\n")
	equal(t, "the next command finds", c.sh("id -u; find . /tmp | sort"), uid+".\n./files\n./out\n./tmp\n/tmp\n")
}
