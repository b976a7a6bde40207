package faults

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
)

func TestClientsThatVanish(t *testing.T) {
	for _, load := range workloads {
		t.Run(load.name, func(t *testing.T) {
			r := newRig(t, "max_concurrency: 16") // a job that was left may hold its slot a moment longer
			next := load.prepare(r)
			r.start().interrupt(next, func(_ int, leave func(), done <-chan error) error {
				leave()
				return <-done
			})
			r.finish()
		})
	}
}

// open sends the first part of a request, and never reads.
func (r *rig) open(req *http.Request, part float64) *net.TCPConn {
	r.t.Helper()
	var text bytes.Buffer
	must(r.t, req.Write(&text))
	conn, err := net.Dial("tcp", req.URL.Host)
	must(r.t, err)
	r.t.Cleanup(func() { conn.Close() })
	_, err = conn.Write(text.Bytes()[:int(part*float64(text.Len()))])
	must(r.t, err)
	return conn.(*net.TCPConn)
}

// hang opens connections that go quiet in every state, and returns once the server is in the middle of them.
// Each answer is larger than the sockets' buffers.
func (r *rig) hang() (conns []*net.TCPConn) {
	ctx, big := r.t.Context(), file{"a", "big"}
	must(r.t, r.prints(ctx, "a", request{Command: "head -c 33554432 /dev/zero >files/big"}, ""))
	must(r.t, r.upload(ctx, file{"a", "older"}, "older"))
	streamed := r.jobRequest("streamer", request{Command: "touch files/up; cat /dev/zero", TimeoutSeconds: 3600})
	streamed.Header.Set("Accept", "text/event-stream")
	for _, req := range []*http.Request{
		r.downloadRequest(big),
		r.NewRequest(http.MethodGet, "/v1/archive?path=files", "a", nil),
		r.jobRequest("", shell("head -c 8000000 /dev/zero >$ARTIFACT_DIR/a")),
		streamed,
	} {
		conns = append(conns, r.open(req, 1))
	}
	for i := range 5 {
		conns = append(conns, r.open(r.uploadRequest(file{"a", "older"}, strings.Repeat("x", mib)), r.rand.Float64()*0.99),
			r.open(r.jobRequest(fmt.Sprint(i), shell("echo never")), r.rand.Float64()*0.99))
	}
	r.awaitFile(file{"streamer", "up"})
	return conns
}

func TestClientsThatStopReadingOrSending(t *testing.T) {
	r := newRig(t, "client_timeout: 2s\nmax_timeout: 1h").start()
	r.hang()
	r.finish()
}

func TestClientsThatAreReset(t *testing.T) {
	r := newRig(t, "client_timeout: 1h\nmax_timeout: 1h\ndefault_timeout: 1h\nmax_concurrency: 4").start()
	conns := r.hang()
	for i := range 12 { // some run, some wait for their identity's turn, and some for a slot
		conns = append(conns, r.open(r.jobRequest([]string{"streamer", ""}[i%2], shell("sleep 3600")), 1))
	}
	r.awaitSleepers(3)
	for _, conn := range conns {
		must(t, conn.SetLinger(0))
		must(t, conn.Close())
	}
	r.awaitNone("once the clients are gone", r.leftovers)
	r.finish()
}
