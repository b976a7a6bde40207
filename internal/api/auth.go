package api

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/subtle"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// apiKey is held as a hash, so that comparing it does not tell its length.
type apiKey struct {
	hash                 [sha256.Size]byte
	generated, anonymous bool
}

func loadKey(cfg *config.Config, dataDir string, log *slog.Logger) (apiKey, error) {
	if cfg.APIKey != "" {
		return apiKey{hash: sha256.Sum256([]byte(cfg.APIKey))}, nil
	}
	if cfg.AllowAnonymous {
		log.Warn("allow_anonymous is set: whoever can connect may run code and read every workspace")
		return apiKey{anonymous: true}, nil
	}
	path := filepath.Join(dataDir, "api-key")
	key, err := storedKey(path)
	if err != nil {
		return apiKey{}, fmt.Errorf("keep an API key: %w", err)
	}
	log.Info("no API key is configured; using the one in this file", "file", path)
	return apiKey{hash: sha256.Sum256([]byte(key)), generated: true}, nil
}

func storedKey(path string) (string, error) {
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err := generateKey(path); err != nil {
			return "", err
		}
		content, err = os.ReadFile(path)
	}
	key := strings.TrimSpace(strings.TrimPrefix(string(content), byteOrderMark))
	if err == nil && key == "" {
		err = fmt.Errorf("%s is empty; delete it to get a new key", path)
	}
	return key, err
}

// generateKey publishes by a link, so that two servers that start at once agree.
func generateKey(path string) (err error) {
	file, err := os.CreateTemp(filepath.Dir(path), ".api-key-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.Remove(file.Name())) }()
	_, err = file.WriteString(rand.Text() + rand.Text() + "\n")
	if err = errors.Join(err, file.Sync(), file.Close()); err != nil {
		return err
	}
	if err := os.Link(file.Name(), path); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}

func (k *apiKey) check(r *http.Request) error {
	if k.anonymous {
		// With no key to withhold, any web page could post a form to a server on its reader's machine.
		if err := new(http.CrossOriginProtection).Check(r); err != nil {
			return refuse(http.StatusUnauthorized, "%v", err)
		}
		return nil
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if !strings.EqualFold(scheme, "Bearer") {
		return refuse(http.StatusUnauthorized, "send the API key as `Authorization: Bearer KEY`")
	}
	hash := sha256.Sum256([]byte(strings.TrimLeft(token, " ")))
	if subtle.ConstantTimeCompare(hash[:], k.hash[:]) != 1 {
		return refuse(http.StatusUnauthorized, "the API key is wrong")
	}
	return nil
}

var errNoIdentity = refuse(http.StatusBadRequest, "send X-Runbox-Identity, or both X-Runbox-Namespace and X-Runbox-Principal")

func identityOf(header http.Header) (workspace.Identity, error) {
	token, namespace, principal := header["X-Runbox-Identity"], header["X-Runbox-Namespace"], header["X-Runbox-Principal"]
	switch [...]int{len(token), len(namespace), len(principal)} {
	case [...]int{0, 0, 0}:
		return workspace.Identity{}, errNoIdentity
	case [...]int{1, 0, 0}:
		return workspace.TokenIdentity(token[0])
	case [...]int{0, 1, 1}:
		return workspace.ScopedIdentity(namespace[0], principal[0])
	}
	return workspace.Identity{}, badRequest("send either one X-Runbox-Identity, or one X-Runbox-Namespace and one X-Runbox-Principal")
}
