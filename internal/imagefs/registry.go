package imagefs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/types"
	"golang.org/x/sys/unix"
)

const (
	maxRetries = 3
	// resumeProgress is how much a cut download must have brought to start its retries afresh.
	resumeProgress = 1 << 20

	manifestTypes = types.OCIImageIndex + "," + types.OCIManifestSchema1 + "," +
		types.DockerManifestList + "," + types.DockerManifestSchema2
)

// registry reads one repository. It stands on the library's authenticating transport rather than on
// its remote package, which cannot resume a download, takes manifests of 100 MiB, and fetches a
// layer from any URL that the manifest gives.
type registry struct {
	client     *http.Client
	base       string
	anonymous  bool
	retryDelay time.Duration
}

func (s *Store) connect(ctx context.Context, w *wire, at endpoint, r reference, anonymous bool) (*registry, error) {
	var opts []name.Option
	if at.allowsHTTP() {
		opts = append(opts, name.Insecure)
	}
	host, err := name.NewRegistry(at.host, opts...)
	if err != nil {
		return nil, err
	}
	repo := host.Repo(at.prefix + r.repository)
	auth := authn.Anonymous
	if !anonymous {
		if auth, err = authn.Resolve(ctx, authn.DefaultKeychain, repo); err != nil {
			return nil, fmt.Errorf("read the registry credentials: %w", err)
		}
	}
	// The transport replaces the scheme with the one that the registry answered on.
	reg := &registry{base: "https://" + host.RegistryStr() + "/v2/" + repo.RepositoryStr(), anonymous: anonymous, retryDelay: s.retryDelay}
	return reg, reg.retry(ctx, func() error {
		authenticated, err := transport.NewWithContext(ctx, host, auth, w, []string{repo.Scope(transport.PullScope)})
		reg.client = &http.Client{Transport: authenticated}
		return err
	})
}

func (r *registry) get(ctx context.Context, path string, header http.Header) (*http.Response, error) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, r.base+path, nil)
	if err != nil {
		return nil, err
	}
	req.Header = header
	resp, err := r.client.Do(req)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return nil, failed.Err // after a redirect the URL is signed, and so a secret
	} else if err != nil {
		return nil, err
	}
	if err := transport.CheckError(resp, http.StatusOK, http.StatusPartialContent); err != nil {
		_ = resp.Body.Close()
		return nil, err
	}
	return resp, nil
}

// manifest also takes a tag.
func (r *registry) manifest(ctx context.Context, tagOrDigest string) (data []byte, err error) {
	digest := ""
	if strings.Contains(tagOrDigest, ":") {
		digest = tagOrDigest
	}
	err = r.retry(ctx, func() error {
		resp, err := r.get(ctx, "/manifests/"+tagOrDigest, http.Header{"Accept": {string(manifestTypes)}})
		if err == nil {
			data, err = readDocument(resp.Body, digest)
		}
		return err
	})
	return data, err
}

func (r *registry) blob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error) {
	return &resumable{ctx: context.WithValue(ctx, blobRequest{}, true), registry: r, path: "/blobs/" + digest.String()}, nil
}

// resumable is a download that carries on where a connection broke.
type resumable struct {
	ctx      context.Context
	registry *registry
	path     string
	body     io.ReadCloser
	offset   int64
	// failures counts those since the download was at failedAt.
	failures int
	failedAt int64
}

func (d *resumable) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil {
		if d.body == nil {
			err = d.reopen()
		}
		if err == nil {
			n, err = d.body.Read(p)
			d.offset += int64(n)
			if err == nil || errors.Is(err, io.EOF) {
				return n, err
			}
		}
		_ = d.Close()
		if d.offset >= d.failedAt+resumeProgress {
			d.failures, d.failedAt = 0, d.offset
		}
		err = d.registry.backOff(d.ctx, d.failures, err)
		d.failures++
	}
	return n, err
}

func (d *resumable) reopen() error {
	header := http.Header{}
	if d.offset > 0 {
		header.Set("Range", fmt.Sprintf("bytes=%d-", d.offset))
	}
	resp, err := d.registry.get(d.ctx, d.path, header)
	if err != nil {
		return err
	}
	d.body = resp.Body
	if resp.StatusCode == http.StatusOK { // from the start, whatever we asked for
		if _, err = io.CopyN(io.Discard, d.body, d.offset); errors.Is(err, io.EOF) {
			err = io.ErrUnexpectedEOF
		}
	}
	return err
}

func (d *resumable) Close() error {
	body := d.body
	if d.body = nil; body == nil {
		return nil
	}
	return body.Close()
}

func (r *registry) retry(ctx context.Context, attempt func() error) error {
	for failures := 0; ; failures++ {
		err := attempt()
		if err == nil {
			return nil
		}
		if err := r.backOff(ctx, failures, err); err != nil {
			return err
		}
	}
}

// backOff waits for the next attempt, or returns the error to give up with.
func (r *registry) backOff(ctx context.Context, failures int, err error) error {
	if failures < maxRetries && transient(err) {
		return sleep(ctx, r.retryDelay<<failures)
	}
	passing := transient(err)
	if answer, ok := errors.AsType[*transport.Error](err); ok {
		err = r.explain(answer)
	} else if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		// Not wrapped, as readers would take it for the end of the data.
		err = errors.New("the registry closed the connection early")
	}
	if passing {
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	}
	return err
}

// transient leaves out refused connections and unknown hosts, so that being offline is noticed at once.
func transient(err error) bool {
	if answer, ok := errors.AsType[*transport.Error](err); ok {
		status := answer.StatusCode
		return status >= http.StatusInternalServerError || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout
	}
	for _, passing := range []error{errStalled, io.EOF, io.ErrUnexpectedEOF, unix.ECONNRESET, unix.EPIPE, unix.ETIMEDOUT, net.ErrClosed} {
		if errors.Is(err, passing) {
			return true
		}
	}
	return false
}

// explain words a registry's refusal. The registry's own text is quoted, as it may reach a terminal.
func (r *registry) explain(answer *transport.Error) error {
	said := fmt.Sprintf("the registry answered %d %s", answer.StatusCode, http.StatusText(answer.StatusCode))
	if len(answer.Errors) > 0 {
		said += fmt.Sprintf(", %.200q", answer.Errors[0].Message)
	}
	switch denied := answer.StatusCode == http.StatusUnauthorized || answer.StatusCode == http.StatusForbidden; {
	case denied && r.anonymous:
		return fmt.Errorf("%w, or private: %s (credentials are sent only for images in allowed_images)", ErrNotFound, said)
	case denied:
		return fmt.Errorf("%w, or private: %s (credentials are read from Docker's config.json)", ErrNotFound, said)
	case answer.StatusCode == http.StatusNotFound:
		return fmt.Errorf("%w: %s", ErrNotFound, said)
	}
	return errors.New(said)
}
