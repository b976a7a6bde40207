//go:build bench

package bench

import (
	"bytes"
	"cmp"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"
	"log"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// bareServerVariable turns the test program into the bare file server, which so has a process as ours does.
const bareServerVariable = "BENCH_SERVE_FILES"

type uploaded struct {
	Size int64 `json:"size"`
}

// serveBare takes an upload as the plain body. Like ours, it has the file on disk before it answers.
func serveBare(dir, addr string) {
	http.Handle("GET /", http.FileServer(http.Dir(dir)))
	http.HandleFunc("PUT /data", func(w http.ResponseWriter, r *http.Request) {
		file, err := os.Create(filepath.Join(dir, "data"))
		if err != nil {
			log.Fatal(err)
		}
		size, err := io.Copy(file, r.Body)
		if err := cmp.Or(err, file.Sync(), file.Close(), json.NewEncoder(w).Encode(uploaded{size})); err != nil {
			log.Fatal(err)
		}
	})
	log.Fatal(http.ListenAndServe(addr, nil))
}

func startBare(t *testing.T) *sandboxtest.Server {
	addr := sandboxtest.FreeAddr(t)
	cmd := exec.Command(os.Args[0], addr)
	cmd.Env = []string{bareServerVariable + "=" + t.TempDir()}
	return startServer(t, cmd, addr, "/")
}

// content is a random block, repeated.
type content struct {
	block []byte
	times int
}

func (c content) size() int64 { return int64(len(c.block) * c.times) }

// request sends the content between a head and a tail.
func (c content) request(srv *sandboxtest.Server, method, path, identity, head, tail string) *http.Request {
	req := srv.NewRequest(method, path, identity, io.MultiReader(strings.NewReader(head), c.reader(), strings.NewReader(tail)))
	req.ContentLength = int64(len(head)+len(tail)) + c.size()
	return req
}

func (c content) reader() io.Reader {
	blocks := make([]io.Reader, c.times)
	for i := range blocks {
		blocks[i] = bytes.NewReader(c.block)
	}
	return io.MultiReader(blocks...)
}

// checksum is one that the processor computes far faster than loopback delivers.
func checksum(r io.Reader) (string, error) {
	sum := crc32.New(crc32.MakeTable(crc32.Castagnoli))
	size, err := io.CopyBuffer(sum, r, make([]byte, 128<<10))
	return fmt.Sprintf("%d bytes, CRC %x", size, sum.Sum32()), err
}

func downloading(srv *sandboxtest.Server, path, identity string) side {
	return side{run: func(int) (string, error) {
		body, err := send(srv.Client, srv.NewRequest(http.MethodGet, path, identity, nil))
		if err != nil {
			return "", err
		}
		defer body.Close()
		return checksum(body)
	}}
}

func uploading(srv *sandboxtest.Server, request func() *http.Request) side {
	return side{run: func(int) (string, error) {
		reply, err := fetchJSON[uploaded](srv.Client, request())
		return fmt.Sprint(reply.Size), err
	}}
}

func TestTransfers(t *testing.T) {
	srv := install(t, "max_upload_bytes: 2GiB\nmax_request_bytes: 2GiB\nquota_bytes: 4GiB").Serve()
	peer, identity, usage := startBare(t), newIdentity(t, srv), usageOf(t, srv)
	small, large, size := content{make([]byte, 4096), 1}, content{make([]byte, mebibyte), 1024}, "1 GiB"
	if testing.Short() {
		large.times, size = 64, "64 MiB"
	}
	compareTransfers(t, srv, peer, identity, small, row{section: warm, work: "4 KiB", samples: 150})
	before := usage.status().VmRSS
	// 0.8 of the speed is 1.25 of the time.
	compareTransfers(t, srv, peer, identity, large, row{section: sustained, work: size, samples: 3, target: atMost(1.25)})
	reportFigure(sustained, "the supervisor's peak growth over both", float64(usage.status().VmHWM-before)/mebibyte, 32, "MiB")
}

// compareTransfers checks the bytes that were uploaded by downloading them.
func compareTransfers(t *testing.T, srv, peer *sandboxtest.Server, identity string, c content, r row) {
	const name = "a bare Go file server"
	rand.Read(c.block)
	up, down, boundary := r, r, rand.Text()
	up.work, up.want = "upload of "+r.work, fmt.Sprint(c.size())
	up.ours = uploading(srv, func() *http.Request {
		req := c.request(srv, http.MethodPost, "/v1/files", identity,
			"--"+boundary+"\r\nContent-Disposition: form-data; name=file; filename=data\r\n\r\n", "\r\n--"+boundary+"--\r\n")
		req.Header.Set("Content-Type", "multipart/form-data; boundary="+boundary)
		return req
	})
	up.peer = uploading(peer, func() *http.Request { return c.request(peer, http.MethodPut, "/data", "", "", "") }).named(name)
	compare(t, up)

	want, err := checksum(c.reader())
	must(t, err)
	down.work, down.want = "download of "+r.work, want
	down.ours, down.peer = downloading(srv, "/v1/path?path=files/data", identity), downloading(peer, "/data", "").named(name)
	compare(t, down)
}
